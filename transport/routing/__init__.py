"""The `Router`: its public calls, its table of peers, and what other layers may ask of it."""

from kungfu.transport.routing._router import close_hooks, stats_of

__all__ = ["close_hooks", "stats_of"]
