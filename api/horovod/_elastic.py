"""Horovod's elastic states, on `kungfu.elastic`. The framework packages add their own."""

from collections.abc import Callable
from typing import Any

import kungfu.elastic
from kungfu import Group
from kungfu._core import join_world
from kungfu.collective.engine import finish_gpu_calls
from kungfu.elastic import run
from kungfu.horovod._process_sets import forget_process_sets_from_before

__all__ = ["ObjectState", "State", "run"]


class State(kungfu.elastic.State):
    """Horovod's base state. A subclass may override `save`, `restore`, `sync` and `reset`."""

    _names: frozenset[str] = frozenset()
    _is_in_override = False

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        """Takes Horovod's arguments, and needs neither."""
        super().__init__()

    def commit(self, *, checkpoint: bool = False) -> None:
        self._confirm_gpu_calls()
        self._call_override(self.save)
        super().commit(checkpoint=checkpoint)

    def check_host_updates(self) -> None:
        """Lets a planned change happen here, without the copy that `commit` makes."""
        if self._after_commit is not None:
            self._prepare_commit()
            self._after_commit()

    def save(self) -> None:
        if not self._is_in_override:
            self._prepare_commit()
            finish_gpu_calls()  # But no barrier, since one rank may call this alone.
            self._take_snapshot()

    def restore(self) -> None:
        if not self._is_in_override:
            super()._roll_back()

    def sync(self) -> None:
        if not self._is_in_override:
            super()._sync(join_world(), 0)

    def reset(self) -> None:
        """Called after each change of membership, before the reset callbacks."""

    def on_reset(self) -> None:
        self.reset()
        super()._call_reset_callbacks()

    def bind(self, /, **objects: Any) -> None:
        raise TypeError("Horovod's states have no bind(). Use kungfu.elastic.State.")

    def checkpoint_to(self, folder: Any, **options: Any) -> None:
        self._refuse_own_copies()
        super().checkpoint_to(folder, **options)

    def load_checkpoint(self, path: Any, **options: Any) -> None:
        self._refuse_own_copies()
        super().load_checkpoint(path, **options)

    def _refuse_own_copies(self) -> None:
        if type(self).restore is not State.restore:
            raise TypeError(
                f"{type(self).__name__} overrides restore(), and a checkpoint cannot hold what it "
                "keeps that way. Pass that to ObjectState's constructor instead, as an object with "
                "state_dict() and load_state_dict() if need be."
            )

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self._names}

    def _call_override(self, method: Callable[[], None]) -> None:
        """Calls an override. Its `super()` then does nothing, since our part is done separately."""
        self._is_in_override = True
        try:
            method()
        finally:
            self._is_in_override = False

    def _roll_back(self) -> None:
        super()._roll_back()
        self._call_override(self.restore)

    def _prepare_sync(self, is_rolled_back: bool = False) -> int:
        return super()._prepare_sync(is_rolled_back and type(self).restore is State.restore)

    def _sync(self, group: Group, source: int, **options: Any) -> None:
        forget_process_sets_from_before(group)
        # An override copies from rank 0, and both parts must be of the same commit.
        super()._sync(group, source if type(self).sync is State.sync else 0, **options)
        self._call_override(self.sync)
        # Or a rollback would take a newcomer's part back to what it made itself.
        self._confirm_gpu_calls()
        self._call_override(self.save)

    def _call_reset_callbacks(self) -> None:
        if self._is_continuing:
            self.on_reset()


class ObjectState(State):
    """Keeps the attributes that are named here, and no others."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **kwargs: Any) -> None:
        super().__init__()
        self._names = frozenset(kwargs)
        self._add_fields(kwargs)
