"""The `Router`: its public calls, its table of peers, and what other layers may ask of it."""

from kungfu.transport.routing._members import Members as Members
from kungfu.transport.routing._peer_table import PeerTable as PeerTable
from kungfu.transport.routing._router import close_hooks as close_hooks
from kungfu.transport.routing._router import is_encrypted as is_encrypted
from kungfu.transport.routing._router import link_fault_hooks as link_fault_hooks
from kungfu.transport.routing._router import link_timeout_of as link_timeout_of
from kungfu.transport.routing._router import open_resumable_lane as open_resumable_lane
from kungfu.transport.routing._router import peers_of as peers_of
from kungfu.transport.routing._router import raise_for_other_release as raise_for_other_release
from kungfu.transport.routing._router import stats_of as stats_of
from kungfu.transport.routing._waiting import error_for as error_for
from kungfu.transport.routing._waiting import yield_counter as yield_counter
