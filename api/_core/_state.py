"""The process's one session: joined on first use, left at exit, and let go of in a forked child."""

import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from kungfu._core._exit import leave_at_exit
from kungfu._core._group import Group
from kungfu._core._session import Session
from kungfu.collective.arrays import shared_array
from kungfu.collective.engine import FORKED
from kungfu.native import Arena, KungFuError, Shortcut

world: Group | None = None
# The world's, where `kf.all_reduce` can reach them in one step.
shortcuts: dict[Hashable, Shortcut] = {}
_last_world: Group | None = None
_session: Session | None = None
_generation = 0
_arena: Arena | None = None
_lock = threading.RLock()
_arena_lock = threading.Lock()


def join() -> Group:
    """The world. An elastic worker that is not one of its ranks gets a stand-in, which is false."""
    global _generation
    # Without the lock, which a thread that is leaving holds while it waits for the router's.
    if (joined := world) is not None:
        return joined
    with _lock:
        if world is not None:
            return world
        if _session is not None:
            raise KungFuError(FORKED if _session.is_forked else "kf.init() is already under way.")
        if os.environ.get("KUNGFU_WORKER_ID"):
            from kungfu.elastic.membership import own_worker

            if (worker := own_worker()) is not None:
                return worker.world()
        session = Session(_generation)
        _generation += 1
        return enter(session)


def enter(session: Session) -> Group:
    global world, shortcuts, _last_world, _session
    with _lock:
        _session = session
        try:
            session.join(_own_arena())
        except BaseException:
            _session = None
            raise
        world = _last_world = Group(session, list(range(session.world.size)), session.world)
        shortcuts = world._engine.shortcuts
        leave_at_exit(_leave)
        return world


def last_world() -> Group:
    """For questions such as `rank()`, which should not join again after a shutdown."""
    return join() if _last_world is None else _last_world


def init() -> None:
    """Joins the job now, rather than on first use. Alone, a process is rank 0 of 1."""
    join()._refuse_if_forked()


def shutdown() -> None:
    """Leaves the job, as happens anyway at exit. If all ranks leave, they can join again."""
    _leave(in_a_hurry=False)


def empty(shape: int | Sequence[int], dtype: Any = "float32") -> Any:
    """An uninitialised array in shared memory, which one host's ranks reduce with no staging."""
    return shared_array(_own_arena(), shape, dtype)


def _leave(*, in_a_hurry: bool) -> None:
    global world, shortcuts, _session
    if (session := _session) is not None and session.thread.is_current:
        raise KungFuError("A control handler cannot call kf.shutdown(). Use another thread.")
    with _lock:
        if _session is None or _session.is_forked:
            return
        try:
            _session.leave(in_a_hurry=in_a_hurry)
        finally:
            _session = world = None
            shortcuts = {}


def _own_arena() -> Arena | None:
    global _arena
    with _arena_lock:
        if _arena is None or _arena.inherited:
            try:
                _arena = Arena()
            except OSError:
                _arena = None
        return _arena


def _after_fork() -> None:
    global _lock, _arena_lock
    _lock, _arena_lock = threading.RLock(), threading.Lock()
    # The session is kept for good: freeing its loop would change the parent's epoll set.
    if _session is not None and not _session.is_forked:
        _session.abandon_after_fork()


os.register_at_fork(after_in_child=_after_fork)
