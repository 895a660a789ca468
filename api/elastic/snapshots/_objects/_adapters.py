"""Objects that a State keeps by their contents, so that they stay the same objects."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kungfu._frameworks._torch_optimizers import load_optimizer
from kungfu.elastic.snapshots._objects import _gradients
from kungfu.elastic.snapshots._objects._modules import is_torch, load_module, save_module
from kungfu.elastic.snapshots._objects._settings import ModuleSetup, OptimizerSetup, Setup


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
    setup: type[Setup] = Setup


def _has_state_dict(x: Any) -> bool:
    methods = getattr(x, "state_dict", None), getattr(x, "load_state_dict", None)
    return all(map(callable, methods)) and not isinstance(x, type)


def _both(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda thing: (first(thing), second(thing))


_PLAIN = Kind(_has_state_dict, lambda x: x.state_dict(), lambda x, state: x.load_state_dict(state))
_WITH_GRADIENTS = _PLAIN._replace(
    on_new_membership=_both(_gradients.drop, _PLAIN.on_new_membership),
    on_rollback=_both(_gradients.roll_back, _PLAIN.on_rollback),
    on_commit=_both(_gradients.note_commit, _PLAIN.on_commit),
)
_KINDS = [
    _WITH_GRADIENTS._replace(
        matches=lambda x: is_torch(x, "nn", "Module"),
        save=save_module,
        load=load_module,
        setup=ModuleSetup,
    ),
    _WITH_GRADIENTS._replace(
        matches=lambda x: is_torch(x, "optim", "Optimizer"),
        load=load_optimizer,
        setup=OptimizerSetup,
    ),
    _PLAIN._replace(
        matches=lambda x: is_torch(x, "amp", "GradScaler"),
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
