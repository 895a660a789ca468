"""Objects that every rank has one of: they follow a group, and label their state dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kungfu._core._group import Group
from kungfu._core._purposes import ObjectIdentity, calls_for
from kungfu._core._world import check_group, resolve_group

STATE_VERSION = 1


class Replica:
    """The base of algorithms, monitors and `PolicyRunner`. With no `group`, it follows resizes."""

    _saved: tuple[str, ...] = ()  # The attributes that its state dict holds.

    def __init__(self, kind: str, group: Group | None = None) -> None:
        self.chosen_group = check_group(group)
        self._group: Group | None = None
        self._identity = ObjectIdentity(kind)

    def prepare(self) -> Group:
        """Adapts to a resize, and returns the group. The hooks call it."""
        if (group := resolve_group(self.chosen_group)) is not self._group:
            self._start_in(group)
            self._group = group
        return group

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Other ranks need not call it."""
        return stamp(self, **{name: getattr(self, name) for name in self._saved})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stamp(state, type(self).__name__)
        for name in self._saved:
            setattr(self, name, state[name])

    def _start_in(self, group: Group) -> object:
        """Runs at the first use, and at the first after each resize."""

    def _calls(self, group: Group) -> Group:
        return calls_for(group, self._identity.name(group))

    def _adopt_newest(self, group: Group, *progress: int) -> None:
        """If ranks differ in `progress`, loads the state of the first that has the highest."""
        calls = self._calls(group)
        everyones = calls.all_gather(np.array(progress, np.int64)).tolist()
        if min(everyones) < (furthest := max(everyones)):
            root = everyones.index(furthest)
            self.load_state_dict(calls.broadcast_object(self.state_dict(), root=root))


def stamp(owner: object, **fields: Any) -> dict[str, Any]:
    """A state dict of `fields`, labelled with its format version and its owner's class."""
    return {"version": STATE_VERSION, "kind": type(owner).__name__, **fields}


def check_stamp(state: Any, kind: str) -> None:
    """Raises unless the class named `kind` saved `state`, in a format that this release reads."""
    if not isinstance(state, Mapping) or "version" not in state or "kind" not in state:
        raise ValueError(f"{kind}.load_state_dict needs what its state_dict() returned")
    if state["kind"] != kind:
        raise ValueError(
            f"this state was saved by {state['kind']}, so {kind} cannot load it. "
            f"Pass what {kind}'s state_dict() returned."
        )
    if state["version"] != STATE_VERSION:
        raise ValueError(
            f"this {kind} was saved in format {state['version']!r}, but this release of KungFu "
            f"reads only format {STATE_VERSION}. Upgrade kungfu-collective."
        )
