"""Calls between two ranks: messages, queues, the one-sided store, ping and control."""

from kungfu.collective.p2p._buffers import ReceiveBuffer
from kungfu.collective.p2p._channels import parse_array
from kungfu.collective.p2p._peer_calls import PeerCalls
from kungfu.collective.p2p._saved_arrays import NotSavedError

__all__ = ["NotSavedError", "PeerCalls", "ReceiveBuffer", "parse_array"]
