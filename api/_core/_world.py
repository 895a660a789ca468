"""Finds the world, which is the group of all ranks, and joins the job on first use."""

import os
from typing import Any

from kungfu._core import _current
from kungfu._core._group import Group
from kungfu._core._session import Session
from kungfu.collective.engine import FORKED
from kungfu.native import KungFuError
from kungfu.native.formatting import brief


def join_world() -> Group:
    """The world. An elastic worker that is not one of its ranks gets a placeholder."""
    # Without the lock, which a thread that is leaving holds while it waits for the router's.
    if (world := _current.world) is not None:
        return world
    with _current.lock:
        if _current.world is not None:
            return _current.world
        if (session := _current.session) is not None:
            raise KungFuError(FORKED if session.is_forked else "kf.init() is already under way.")
        if os.environ.get("KUNGFU_WORKER_ID"):
            from kungfu._core.membership import current_worker

            if (worker := current_worker()) is not None:
                return worker.world()
        session = Session(_current.generation)
        _current.generation += 1
        return _current.enter(session)


def current_world() -> Group | None:
    """The world, or None while this process is in no job."""
    return _current.world


def last_world() -> Group:
    """The newest world, even after a shutdown. For `rank()` and such, which must not join again."""
    return join_world() if _current.last_world is None else _current.last_world


def check_group(group: Any) -> Group | None:
    if not isinstance(group, Group | None):
        raise TypeError(f"group must come from kungfu.new_group(), or be None, not {brief(group)}")
    return group


def resolve_group(group: Group | None) -> Group:
    """The group that a `group=` argument means now. None follows the world through resizes."""
    return join_world() if group is None else group
