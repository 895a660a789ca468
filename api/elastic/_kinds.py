"""Objects that a State keeps by their contents, so that they stay the same objects."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from kungfu._torch_state import load_optimizer


def _telling(method: str) -> Callable[[Any], Any]:
    return lambda thing: hasattr(type(thing), method) and getattr(thing, method)()


class Kind(NamedTuple):
    matches: Callable[[Any], bool]
    save: Callable[[Any], Any]  # may return the object's own arrays
    load: Callable[[Any, Any], Any]
    on_new_membership: Callable[[Any], Any] = _telling("_on_new_membership")
    # Drops what a failed step left behind. Called before `load` in a rollback.
    on_rollback: Callable[[Any], Any] = _telling("_on_rollback")
    on_commit: Callable[[Any], Any] = _telling("_on_commit")


def _has_state_dict(x: Any) -> bool:
    methods = getattr(x, "state_dict", None), getattr(x, "load_state_dict", None)
    return all(map(callable, methods)) and not isinstance(x, type)


def _is_torch(x: Any, package: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(package), name, ()))


def _dropping_gradients(then: Callable[[Any], Any]) -> Callable[[Any], None]:
    """Gradients are no part of a snapshot, so every rank goes on without, as a new one does."""

    def drop(thing: Any) -> None:
        if _is_torch(thing, "torch.nn", "Module"):
            parameters = thing.parameters()
        else:
            parameters = (p for group in thing.param_groups for p in group["params"])
            if hasattr(thing, "_reducer"):
                thing._reducer.reset()
        for parameter in parameters:
            parameter.grad = None
        then(thing)

    return drop


_PLAIN = Kind(_has_state_dict, lambda x: x.state_dict(), lambda x, state: x.load_state_dict(state))
_WITH_GRADIENTS = _PLAIN._replace(
    on_new_membership=_dropping_gradients(_PLAIN.on_new_membership),
    on_rollback=_dropping_gradients(_PLAIN.on_rollback),
)
_KINDS = [
    _WITH_GRADIENTS._replace(matches=lambda x: _is_torch(x, "torch.nn", "Module")),
    _WITH_GRADIENTS._replace(
        matches=lambda x: _is_torch(x, "torch.optim", "Optimizer"), load=load_optimizer
    ),
    _PLAIN._replace(
        matches=lambda x: _is_torch(x, "torch.amp", "GradScaler"),
        # Otherwise it remembers the failed step's unscale_() and refuses the next.
        on_rollback=lambda scaler: getattr(scaler, "_per_optimizer_states", {}).clear(),
        # A disabled one saves nothing, and an enabled one refuses to load that.
        load=lambda scaler, state: state and scaler.load_state_dict(state),
    ),
    _PLAIN,
]


def register(kind: Kind) -> None:
    """It takes precedence over those before it."""
    _KINDS.insert(0, kind)


def kind_of(x: Any) -> Kind | None:
    return next((kind for kind in _KINDS if kind.matches(x)), None)
