"""Holds the process's current session, and leaves it at exit."""

import os
import threading
from collections.abc import Hashable

from kungfu._core._children import tell_children
from kungfu._core._exit import leave_at_exit
from kungfu._core._group import Group
from kungfu._core._session import Session
from kungfu.native import Arena, KungFuError, Shortcut
from kungfu.transport.arrays import new_arena

# Held while a session is entered or left.
lock = threading.RLock()
session: Session | None = None
world: Group | None = None
last_world: Group | None = None
# The table of the world's engine, kept here so that `kf.all_reduce` reaches it in one step.
shortcuts: dict[Hashable, Shortcut] = {}
# Likewise the routes of `kf.send` and `kf.recv`.
routes: list[object] = [{}, {}]
# Each `kf.init()` after a shutdown meets the other ranks under a new number.
generation = 0
_arena: Arena | None = None
_arena_lock = threading.Lock()


def enter(new: Session) -> Group:
    """Joins the job through this session, and returns its world."""
    global session, world, last_world, shortcuts
    with lock:
        session = new
        try:
            new.join(own_arena())
        except BaseException:
            session = None
            raise
        world = last_world = Group(new, new.core)
        shortcuts = new.core.engine.shortcuts
        routes[:] = new.core.peer_calls.sends, new.core.peer_calls.receives
        tell_children(world)
        leave_at_exit(leave)
        return world


def leave(*, abort: bool) -> None:
    """Ends the current session, if there is one. See `Session.leave`."""
    global session, world, shortcuts
    if (current := session) is not None and current.thread.is_current:
        raise KungFuError("A control handler cannot call kf.shutdown(). Use another thread.")
    with lock:
        if session is None or session.is_forked:
            return
        try:
            session.leave(abort=abort)
        finally:
            session = world = None
            shortcuts, routes[:] = {}, [{}, {}]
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
