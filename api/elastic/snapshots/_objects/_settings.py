"""What decides a step but is in no `state_dict`: layers, modes, frozen weights, parameter groups.

A rollback puts all of it back. Another process gets only the settings that training has changed,
so that what a script sets before it trains stays the script's to change.

A layer's flag or count may describe a cache, such as a table that it makes on first use, and no
other process gets that. So these go only to a layer whose other attributes are the same.
"""

import sys
import zlib
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from kungfu._frameworks._checksums import checksum
from kungfu._frameworks._torch_tensors import constant, constant_name, is_dense, refuse_subclass
from kungfu.elastic.snapshots._arrays import spec_of
from kungfu.elastic.snapshots._objects._modules import is_torch

_SETTINGS = frozenset([type(None), bool, int, float, str])
_MEMBERS = ("_parameters", "_buffers", "_modules")
_NESTING = 3


class Parameters:
    """The parameters of a State's fields, under names that are the same in every process."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    @cached_property
    def by_name(self) -> dict[str, Any]:
        return dict(_named_parameters(self._fields, "", _NESTING))

    @cached_property
    def names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in reversed(self.by_name.items())}


def _named_parameters(x: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if is_torch(x, "nn", "Module"):
        yield from x.named_parameters(path)
    elif sys.modules["torch"].is_tensor(x):
        yield path, x
    elif depth and isinstance(x, dict | list | tuple):
        for key, item in x.items() if isinstance(x, dict) else enumerate(x):
            if type(item) not in _SETTINGS:
                yield from _named_parameters(item, f"{path}/{key}", depth - 1)


class Setup:
    """That of one object, as it is at the moment when this is made."""

    def __init__(self, thing: Any, parameters: Parameters) -> None:
        self.thing = thing
        self.tensors: dict[int, Any] = {}  # that the object changes, and no field holds

    def restore(self) -> None:
        """Undoes what has changed since."""

    def settings(self) -> dict[str, Any]:
        """As plain values, under the keys that docs/checkpoints.md lists."""
        return {"class": type(self.thing).__name__}

    def apply(self, settings: dict[str, Any], *, is_training: bool) -> None:
        """Takes another process's settings. One that only reads a checkpoint keeps its modes."""
        own = type(self.thing).__name__
        if (saved := settings.get("class", own)) != own:
            raise TypeError(
                f"training has replaced it with a {saved}, but this rank has a {own}. Make both "
                "at the start, and give each a field"
            )

    def load(self, tensors: dict[int, Any]) -> None:
        """Takes the saved `tensors`."""


class ModuleSetup(Setup):
    def __init__(self, thing: Any, parameters: Parameters) -> None:
        super().__init__(thing, parameters)
        self._layers = []
        for path, layer in thing.named_modules():
            if layer.__class__.__module__.startswith("torch.distributed.fsdp"):
                raise TypeError(f"it has a {type(layer).__name__}, whose ranks each hold a shard")
            own = vars(layer)
            # Those of TorchScript are not dicts, and cannot change.
            members = [(x, x.copy()) for key in _MEMBERS if isinstance(x := own.get(key), dict)]
            self._layers.append((path, layer, own.copy(), members))
        self._parameters = []
        for name, p in thing.named_parameters():
            refuse_subclass(p, f"its parameter {name}")
            has_grad = p.grad is not None and not p.grad.is_sparse  # that zeros can replace
            self._parameters.append((name, p, p.data, p.requires_grad, has_grad))

    def restore(self) -> None:
        for _, layer, attributes, members in self._layers:
            own = vars(layer)
            for key, value in list(own.items()):
                if key not in attributes and type(value) in _SETTINGS:
                    del own[key]
            own.update(attributes)
            for present, saved in members:
                present.clear()
                present.update(saved)
        for _, parameter, data, requires_grad, has_grad in self._parameters:
            if is_dense(data):
                parameter.data = data
            _set_gradient(parameter, requires_grad, has_grad)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        for name, tensor in self._floats():
            settings[f"{name}#"] = constant_name(tensor.dtype)
        for path, layer, attributes, _ in self._layers:
            settings[f"{path}="] = _describe(layer)
            settings[f"{path}?"] = _checksum_of_others(attributes)
            for key, value in attributes.items():
                if type(value) in _SETTINGS and (type(value) is not int or abs(value) < 2**63):
                    settings[f"{path}:{key}"] = value
        for name, _, _, requires_grad, has_grad in self._parameters:
            settings[f"{name}!"] = [requires_grad, has_grad]
        return settings

    def apply(self, settings: dict[str, Any], *, is_training: bool) -> None:
        super().apply(settings, is_training=is_training)
        layers = {path: layer for path, layer, _, _ in self._layers}
        if is_training:
            self._follow_changes(settings, layers)
        others = {path: _checksum_of_others(attributes) for path, _, attributes, _ in self._layers}
        for name, value in settings.items():
            path, colon, key = name.rpartition(":")
            if not colon or path not in layers:
                continue
            is_alike = settings.get(f"{path}?", others[path]) == others[path]
            is_wanted = is_training if key == "training" else is_alike or type(value) is float
            if is_wanted and {type(value), type(getattr(layers[path], key, None))} <= _SETTINGS:
                vars(layers[path])[key] = value
        for name, parameter, *own in self._parameters:
            requires_grad, has_grad = settings.get(f"{name}!", own[1:])
            _set_gradient(parameter, requires_grad, has_grad if is_training else own[2])

    def _follow_changes(self, settings: dict[str, Any], layers: dict[str, Any]) -> None:
        """Of layers and dtypes, which `load_state_dict` would pass over."""
        for path, layer in layers.items():
            own = _describe(layer)
            # One with weights may be converted anew by each call of the training function.
            if (saved := settings.get(f"{path}=", own)) != own and not layer._parameters:
                raise TypeError(
                    f"training has made its layer {path!r} a {saved}, but this rank has a {own}. "
                    "Make every layer at the start, and choose among them in forward()"
                )
        for name, tensor in self._floats():
            if (saved := settings.get(f"{name}#")) not in (None, constant_name(tensor.dtype)):
                tensor.grad, tensor.data = None, tensor.data.to(constant(saved))

    def _floats(self) -> list[tuple[str, Any]]:
        tensors = *self.thing.named_parameters(), *self.thing.named_buffers()
        return [(name, x) for name, x in tensors if x.is_floating_point()]


def _describe(layer: Any) -> str:
    length = f" of {len(layer)}" if is_torch(layer, "nn", "Sequential") else ""
    return f"{type(layer).__name__}{length}"


def _checksum_of_others(attributes: dict[str, Any]) -> int:
    """Of what a layer holds that no State keeps, apart from its activations."""
    torch, parts = sys.modules["torch"], []
    for key in sorted(attributes.keys() - _attributes_of_every_layer()):
        if type(value := attributes[key]) in _SETTINGS:
            continue
        items = list(value.values()) if isinstance(value, dict) else value
        for x in items if isinstance(items, list | tuple) else [value]:
            if not (torch.is_tensor(x) and x.requires_grad):
                is_array = type(x) in (torch.Tensor, np.ndarray) and spec_of(x)
                parts.append(checksum(x) if is_array else type(x).__name__)
    return zlib.crc32(repr(parts).encode())


@cache
def _attributes_of_every_layer() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _set_gradient(parameter: Any, requires_grad: bool, has_grad: bool) -> None:
    """Optimizers pass over a missing gradient, but apply momentum and decay with one of zeros."""
    if parameter.requires_grad != requires_grad:
        parameter.requires_grad_(requires_grad)
    if has_grad == (parameter.grad is None):
        parameter.grad = sys.modules["torch"].zeros_like(parameter) if has_grad else None


class OptimizerSetup(Setup):
    def __init__(self, thing: Any, parameters: Parameters) -> None:
        super().__init__(thing, parameters)
        self._known = parameters
        self._groups = [(group, list(group["params"])) for group in thing.param_groups]
        names = parameters.names
        self.tensors = {at: p for at, p in enumerate(self._trained()) if id(p) not in names}

    def restore(self) -> None:
        self._regroup(self._groups)

    def settings(self) -> dict[str, Any]:
        names = self._known.names
        groups = [[names.get(id(p)) for p in members] for _, members in self._groups]
        return super().settings() | {"groups": groups}

    def apply(self, settings: dict[str, Any], *, is_training: bool) -> None:
        super().apply(settings, is_training=is_training)
        groups, unnamed = [], iter(self.tensors.values())
        for number, names in enumerate(settings.get("groups", ())):
            members = [self._known.by_name.get(x) if x else next(unnamed, None) for x in names]
            if any(parameter is None for parameter in members):
                raise ValueError(
                    "training has given it a parameter that this rank lacks. Make every "
                    "parameter at the start, in a model or a field of the State"
                )
            groups.append((self._groups[number][0] if number < len(self._groups) else {}, members))
        if groups:
            self._regroup(groups)

    def load(self, tensors: dict[int, Any]) -> None:
        trained = self._trained()
        for at, tensor in tensors.items():
            if trained[at].shape != tensor.shape:
                raise ValueError(f"its parameter {at} had the shape {list(tensor.shape)}")
            trained[at].detach().copy_(tensor.detach())

    def _trained(self) -> list[Any]:
        return [parameter for group in self.thing.param_groups for parameter in group["params"]]

    def _regroup(self, groups: list[tuple[dict[str, Any], list[Any]]]) -> None:
        """Loading the optimizer's state then brings the groups' options."""
        for group, members in groups:
            group.setdefault("params", [])[:] = members
        self.thing.param_groups[:] = [group for group, _ in groups]
