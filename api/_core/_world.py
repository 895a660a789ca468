"""Finds the world, which is the group of all ranks, and joins the job on first use."""

import os
from typing import Any

from kungfu._core import _current, _exit
from kungfu._core._children import joined_parents_world, launched_world
from kungfu._core._group import Group
from kungfu._core._session import Session
from kungfu.collective.engine import FORKED
from kungfu.native import KungFuError
from kungfu.native.formatting import brief


def join_world() -> Group:
    """The world. A rank's subprocess, or an elastic worker with no rank, gets a placeholder."""
    # Without the lock, which a thread that is leaving holds while it waits for the router's.
    if (world := _current.world) is not None:
        return world
    with _current.lock:
        if _current.world is not None:
            return _current.world
        if (session := _current.session) is not None:
            raise KungFuError(FORKED if session.is_forked else "kf.init() is already under way.")
        if _exit.has_given_up:
            raise KungFuError("The script has failed, so this process has left the job.")
        if (parents := joined_parents_world()) is not None:
            return parents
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
    if (world := _current.last_world) is not None:
        return world
    if (world := joined_parents_world()) is None:
        world = launched_world(join_world)
    return join_world() if world is None else world


def check_group(group: Any) -> Group | None:
    if not isinstance(group, Group | None):
        raise TypeError(f"group must come from kungfu.new_group(), or be None, not {brief(group)}")
    return group


def resolve_group(group: Group | None) -> Group:
    """The group that a `group=` argument means now. None follows the world through resizes."""
    return join_world() if group is None else group
