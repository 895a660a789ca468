"""The `Router`: its public calls, its table of peers, and what other layers may ask of it."""

from kungfu.transport.routing._router import close_hooks, dial_retries, traffic_by_peer

__all__ = ["close_hooks", "dial_retries", "traffic_by_peer"]
