"""The adapter for any object with a `state_dict`, from which all others derive."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from kungfu._frameworks._torch_tensors import is_module, is_tensor, without_ddp

SETTING_TYPES = frozenset([type(None), bool, int, float, str])
_MOST_NESTING = 3


class ParameterNames:
    """The torch parameters in a State's fields, under names that are the same in every process."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    @cached_property
    def by_name(self) -> dict[str, Any]:
        return dict(_named_parameters(self._fields, "", _MOST_NESTING))

    @cached_property
    def by_id(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in reversed(self.by_name.items())}


def _named_parameters(x: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if is_module(x):
        yield from without_ddp(x).named_parameters(path)
    elif is_tensor(x):
        yield path, x
    elif depth and isinstance(x, dict | list | tuple):
        for key, item in x.items() if isinstance(x, dict) else enumerate(x):
            if type(item) not in SETTING_TYPES:
                yield from _named_parameters(item, f"{path}/{key}", depth - 1)


class ObjectAdapter:
    """Saves and loads one object. A new adapter is made for each snapshot and each load.

    An object's *settings* decide a step but are in no `state_dict`: layers, modes, frozen weights,
    parameter groups. A rollback puts back all that the adapter noted when it was made. Another
    process gets only those that training has changed, so a script can be edited between runs.

    The `on_…` methods call the object's own `_on_…`, if it has one, as a `Sampler` does.
    """

    def __init__(self, target: Any, parameters: ParameterNames) -> None:
        self.target = target
        self.extra_tensors: dict[int, Any] = {}  # that the object changes, and no field holds

    @staticmethod
    def handles(x: Any) -> bool:
        methods = getattr(x, "state_dict", None), getattr(x, "load_state_dict", None)
        return all(map(callable, methods)) and not isinstance(x, type)

    def save(self) -> Any:
        """The object's state. It may hold the object's own arrays, which the caller copies."""
        return self.target.state_dict()

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)

    def load_extra_tensors(self, tensors: dict[int, Any]) -> None:
        """Takes the saved values of `extra_tensors`."""

    def late_tensors(self) -> list[Any]:
        """Those of its tensors that a newcomer needs only late in its first step."""
        return []

    def hold_back(self, wait: Callable[[], None]) -> Callable[[], None]:
        """Makes any use of `late_tensors` call `wait` first. Returns a function to undo that."""
        return lambda: None

    def settings(self) -> dict[str, Any]:
        """The settings as plain values. Their keys are part of the checkpoint format."""
        return {"class": type(self.target).__name__}

    def restore_settings(self) -> None:
        """Undoes the changes of settings since this adapter was made."""

    def apply_settings(self, settings: dict[str, Any], *, is_training: bool) -> None:
        """Takes another process's settings. One that only reads a checkpoint keeps its modes."""
        own = type(self.target).__name__
        if (saved := settings.get("class", own)) != own:
            raise TypeError(
                f"training has replaced it with a {saved}, but this rank has a {own}. Make both "
                "at the start, and give each a field"
            )

    def on_commit(self) -> None:
        """Gets ready for a snapshot, or raises to refuse it. It may make a collective call."""
        self._call_hook("_on_commit")

    def on_rollback(self) -> None:
        """Drops what a failed step left behind. It comes before `load`."""
        self._call_hook("_on_rollback")

    def on_new_membership(self) -> None:
        """Called once every rank has the state, before the training function."""
        self._call_hook("_on_new_membership")

    def _call_hook(self, name: str) -> None:
        if hasattr(type(self.target), name):
            getattr(self.target, name)()
