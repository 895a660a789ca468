"""How every kind of call is waited for: one deadline, one stall timer and one handle."""

from kungfu.collective.waiting._handle import Handle as Handle
from kungfu.collective.waiting._handle import OnResult as OnResult
from kungfu.collective.waiting._handle import UnreportedFailure as UnreportedFailure
from kungfu.collective.waiting._handle import with_callback as with_callback
from kungfu.collective.waiting._timers import Deadline as Deadline
from kungfu.collective.waiting._timers import StallTimer as StallTimer
