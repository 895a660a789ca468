"""Calls between two ranks: messages, queues, the one-sided store, ping and control."""

from kungfu.collective.p2p._buffers import Target
from kungfu.collective.p2p._peer_calls import PeerCalls
from kungfu.collective.p2p._store import NotSavedError

__all__ = ["NotSavedError", "PeerCalls", "Target"]
