"""For objects that outlive a resize, which replaces the world."""

from typing import Any, Protocol

import numpy as np

from kungfu._core import _state
from kungfu._core._group import Group


class _Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Any) -> None: ...


def resolve(group: Group | None) -> Group:
    return _state.join() if group is None else group


def check_group(group: Any) -> Group | None:
    if not isinstance(group, Group | None):
        raise TypeError(f"group must come from kungfu.new_group(), or be None, not {group!r}")
    return group


def adopt_newest(owner: _Stateful, group: Group, *progress: int) -> None:
    """Joiners take the state of the lowest rank that is furthest on."""
    everyones = group.all_gather(np.array(progress, np.int64)).tolist()
    if min(everyones) < (furthest := max(everyones)):
        root = everyones.index(furthest)
        owner.load_state_dict(group.broadcast_object(owner.state_dict(), root=root))
