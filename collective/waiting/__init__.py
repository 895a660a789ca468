"""How every kind of call is waited for: one deadline, one stall timer and one handle."""

from kungfu.collective.waiting._handle import Handle, OnResult, UnreportedFailure, with_callback
from kungfu.collective.waiting._timers import Deadline, StallTimer

__all__ = ["Deadline", "Handle", "OnResult", "StallTimer", "UnreportedFailure", "with_callback"]
