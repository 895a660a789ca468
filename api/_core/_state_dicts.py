"""Labels, checks and shares the state dicts of algorithms, monitors and policies."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from kungfu._core._group import Group

STATE_VERSION = 1


class _Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Any) -> None: ...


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


def adopt_newest(owner: _Stateful, group: Group, *progress: int) -> None:
    """If ranks differ in `progress`, loads the state of the first that has the highest."""
    everyones = group.all_gather(np.array(progress, np.int64)).tolist()
    if min(everyones) < (furthest := max(everyones)):
        root = everyones.index(furthest)
        owner.load_state_dict(group.broadcast_object(owner.state_dict(), root=root))
