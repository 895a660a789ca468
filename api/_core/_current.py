"""Holds the process's current session, and leaves it at exit."""

import os
import threading

from kungfu._core._children import tell_children
from kungfu._core._exit import leave_at_exit
from kungfu._core._group import Group
from kungfu._core._session import Session
from kungfu.native import Arena, KungFuError
from kungfu.transport.arrays import new_arena

# Held while a session is entered or left.
lock = threading.RLock()
session: Session | None = None
world: Group | None = None
last_world: Group | None = None
# The world's routes for sends, those for receives, and its shortcuts, where C finds them.
tables: list[object] = [{}, {}, {}]
# Each `kf.init()` after a shutdown meets the other ranks under a new number.
generation = 0
_arena: Arena | None = None
_arena_lock = threading.Lock()


def enter(new: Session) -> Group:
    """Joins the job through this session, and returns its world."""
    global session, world, last_world
    with lock:
        session = new
        try:
            new.join(own_arena())
        except BaseException:
            session = None
            raise
        world = last_world = Group(new, new.core)
        calls = new.core.peer_calls
        tables[:] = calls.sends, calls.receives, new.core.engine.shortcuts
        tell_children(world)
        leave_at_exit(leave)
        return world


def leave(*, abort: bool) -> None:
    """Ends the current session, if there is one. See `Session.leave`."""
    global session, world
    if (current := session) is not None and current.thread.is_current:
        raise KungFuError("A control handler cannot call kf.shutdown(). Use another thread.")
    with lock:
        if session is None or session.is_forked:
            return
        try:
            session.leave(abort=abort)
        finally:
            session = world = None
            tables[:] = {}, {}, {}
            if not abort:  # An elastic worker aborts between versions, and keeps its place.
                tell_children(None)


def own_arena() -> Arena | None:
    """This process's shared memory for `kf.empty`, which outlives its sessions."""
    global _arena
    with _arena_lock:
        if _arena is None or _arena.inherited:
            _arena = new_arena()
        return _arena


def _after_fork() -> None:
    global lock, _arena_lock
    lock, _arena_lock = threading.RLock(), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
