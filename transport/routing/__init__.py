"""The `Router`: its public calls, its table of peers, and what other layers may ask of it."""

from kungfu.transport.routing._router import close_hooks as close_hooks
from kungfu.transport.routing._router import stats_of as stats_of
