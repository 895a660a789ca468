"""Horovod's elastic states, on `kungfu.elastic`. The framework packages add their own."""

from collections.abc import Callable
from typing import Any

import kungfu.elastic
from kungfu import Group
from kungfu._core import join_world, session_of
from kungfu.elastic import run
from kungfu.horovod._process_sets import registered

__all__ = ["ObjectState", "State", "run"]


class State(kungfu.elastic.State):
    """A subclass keeps what it likes, by overriding `save`, `restore`, `sync` and `reset`."""

    _names: frozenset[str] = frozenset()
    _is_in_override = False

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        """The arguments are not needed."""
        super().__init__()

    def commit(self, *, checkpoint: bool = False) -> None:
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
            self._take_snapshot()

    def restore(self) -> None:
        if not self._is_in_override:
            super()._restore()

    def sync(self) -> None:
        if not self._is_in_override:
            super()._sync(join_world(), 0)

    def reset(self) -> None:
        """Called after each change of membership, before the reset callbacks."""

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
        """Our part is done whether or not the override calls `super()`, and only once."""
        self._is_in_override = True
        try:
            method()
        finally:
            self._is_in_override = False

    def _restore(self) -> None:
        super()._restore()
        self._call_override(self.restore)

    def _sync(self, group: Group, source: int) -> None:
        _forget_process_sets_from_before(group)
        # An override copies from rank 0, and both parts must be of the same commit.
        super()._sync(group, source if type(self).sync is State.sync else 0)
        self._call_override(self.sync)
        # Or a rollback would take a newcomer's part back to what it made itself.
        self._call_override(self.save)

    def _call_back(self) -> None:
        if self._is_continuing:
            self.reset()
            super()._call_back()


class ObjectState(State):
    """Keeps the attributes that are named here, and no others."""

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **kwargs: Any) -> None:
        super().__init__()
        self._names = frozenset(kwargs)
        self._add_fields(kwargs)


def _forget_process_sets_from_before(world: Group) -> None:
    """Their groups ended with their membership, and the script will add them again."""
    for number, process_set in list(registered.items()):
        if process_set._group is None or session_of(process_set._group) is not session_of(world):
            process_set.process_set_id = process_set._group = None
            del registered[number]
