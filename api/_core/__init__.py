"""The process's session and groups, as the front ends use them."""

from kungfu._core._current import own_arena
from kungfu._core._exit import closing_timeout, leave_at_exit
from kungfu._core._flat_arrays import Flat, check_flat
from kungfu._core._group import Group, core_of, session_of
from kungfu._core._loop import LoopThread
from kungfu._core._purposes import ObjectIdentity, calls_for, reset_numbering
from kungfu._core._replicas import Replica, check_stamp, stamp
from kungfu._core._session import Session
from kungfu._core._world import check_group, current_world, join_world, last_world, resolve_group
from kungfu.collective.waiting import Handle

__all__ = [
    "Flat",
    "Group",
    "Handle",
    "LoopThread",
    "ObjectIdentity",
    "Replica",
    "Session",
    "calls_for",
    "check_flat",
    "check_group",
    "check_stamp",
    "closing_timeout",
    "core_of",
    "current_world",
    "join_world",
    "last_world",
    "leave_at_exit",
    "own_arena",
    "reset_numbering",
    "resolve_group",
    "session_of",
    "stamp",
]
