"""Calls between two ranks: messages, queues, the one-sided store, ping and control."""

from kungfu.collective.p2p._buffers import ReceiveBuffer as ReceiveBuffer
from kungfu.collective.p2p._call import PeerCall as PeerCall
from kungfu.collective.p2p._call import Steps as Steps
from kungfu.collective.p2p._notes import parse_note as parse_note
from kungfu.collective.p2p._notes import spell_array as spell_array
from kungfu.collective.p2p._peer_calls import PeerCalls as PeerCalls
from kungfu.collective.p2p._saved_arrays import NotSavedError as NotSavedError
