"""The adapter for torch modules. Their settings are layers, attributes, dtypes and frozen weights.

A layer's flag or count may describe a cache, such as a table that it makes on first use, and no
other process gets that. So these go only to a layer whose caches are the same.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kungfu._core.membership import current_worker
from kungfu._frameworks import _torch_private
from kungfu._frameworks._checksums import bytes_of, checksum
from kungfu._frameworks._torch_tensors import (
    constant,
    constant_name,
    is_dense,
    refuse_subclass,
    without_ddp,
)
from kungfu.elastic._snapshots._adapters._base import SETTING_TYPES, ParameterNames
from kungfu.elastic._snapshots._adapters._gradients import GradientAdapter
from kungfu.elastic._snapshots._arrays import spec_of
from kungfu.elastic._snapshots._memory import MemoryLocation, locate

_ATTRIBUTES_OF_EVERY_LAYER = frozenset(vars(torch.nn.Module()))
# The key of the buffers that are not persistent. Part of the checkpoint format.
_OTHER_BUFFERS = "kungfu_buffers"


class ModuleAdapter(GradientAdapter):
    def __init__(self, target: Any, parameters: ParameterNames) -> None:
        if isinstance(target, torch.nn.parallel.DistributedDataParallel) and current_worker():
            raise TypeError(
                "it is a DistributedDataParallel, which ends with its membership. Give the State "
                "the plain model, and wrap that inside the training function"
            )
        super().__init__(target := without_ddp(target), parameters)
        self._layers = []
        for path, layer in target.named_modules():
            if layer.__class__.__module__.startswith("torch.distributed.fsdp"):
                raise TypeError(
                    f"it has a {type(layer).__name__}, whose ranks each hold a shard. Build it "
                    "with fully_shard inside the training function, and pass it to state.bind()"
                )
            members = [(each, each.copy()) for each in _torch_private.member_dicts(layer)]
            self._layers.append((path, layer, vars(layer).copy(), members))
        self._parameters = []
        for name, p in target.named_parameters():
            refuse_subclass(p, f"its parameter {name}")
            has_grad = p.grad is not None and not p.grad.is_sparse  # that zeros can replace
            self._parameters.append((name, p, p.data, p.requires_grad, has_grad))

    @staticmethod
    def handles(x: Any) -> bool:
        return isinstance(x, torch.nn.Module)

    def save(self) -> Any:
        return with_other_buffers(self.target, self.target.state_dict())

    def load(self, state: Any) -> None:
        """Loads `state`, whose tensors replace the module's if they are not its own already.

        They are not copied over them: that memory may be something else's, or no longer fit.
        """
        module = self.target
        load_other_buffers(module, state)
        own = module.state_dict()
        for name, layer, key in list(_buffer_slots(module)):
            given, buffer = state.get(name), _torch_private.buffers_of(layer)[key]
            if given is None or _is_same(given, buffer):
                continue
            # Unless a hook has made what is saved.
            if buffer is None or not is_dense(buffer) or _is_same(own.get(name), buffer):
                _torch_private.buffers_of(layer)[key] = _cast_like(given, buffer)
        given_to: dict[MemoryLocation, Any] = {}
        taken_by: dict[MemoryLocation, MemoryLocation] = {}
        moves = [
            (parameter, locate(parameter), given)
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if _is_same(own.get(name), parameter) and _is_alike(given := state.get(name), parameter)
        ]
        for parameter, location, given in moves:
            first = given_to.setdefault(location, given)
            # Format 1 stored tied weights as copies.
            is_split = not (first is given or bytes_of(first).equal(bytes_of(given)))
            if is_split or taken_by.setdefault(locate(given), location) != location:
                raise ValueError("other weights are tied in it than in this script's model")
            if locate(first) != location:
                parameter.data = first
        module.load_state_dict(state)

    def settings(self) -> dict[str, Any]:
        """Adds these keys, in which layers, tensors and parameters go by their dotted names.

        LAYER:ATTRIBUTE  a number, string, boolean or None
        LAYER=           the layer's class, and a Sequential's length
        LAYER?           a checksum of the layer's caches
        TENSOR#          the dtype of a floating-point parameter or buffer
        PARAMETER!       [requires_grad, whether it has a gradient]
        """
        settings = super().settings()
        for name, tensor in self._float_tensors():
            settings[f"{name}#"] = constant_name(tensor.dtype)
        for path, layer, attributes, _ in self._layers:
            settings[f"{path}="] = _describe(layer)
            settings[f"{path}?"] = _checksum_of_caches(attributes)
            for key, value in attributes.items():
                if type(value) in SETTING_TYPES and (type(value) is not int or abs(value) < 2**63):
                    settings[f"{path}:{key}"] = value
        for name, _, _, requires_grad, has_grad in self._parameters:
            settings[f"{name}!"] = [requires_grad, has_grad]
        return settings

    def restore_settings(self) -> None:
        for _, layer, attributes, members in self._layers:
            own = vars(layer)
            for key, value in list(own.items()):
                if key not in attributes and type(value) in SETTING_TYPES:
                    del own[key]
            own.update(attributes)
            for present, saved in members:
                present.clear()
                present.update(saved)
        for _, parameter, data, requires_grad, has_grad in self._parameters:
            if is_dense(data):
                parameter.data = data
            _set_gradient(parameter, requires_grad, has_grad)

    def apply_settings(self, settings: dict[str, Any], *, is_training: bool) -> None:
        super().apply_settings(settings, is_training=is_training)
        layers = {path: layer for path, layer, _, _ in self._layers}
        if is_training:
            _check_layers(settings, layers)
            for name, x in self._float_tensors():
                if (saved := settings.get(f"{name}#")) not in (None, constant_name(x.dtype)):
                    x.grad, x.data = None, x.data.to(constant(saved))
        caches = {path: _checksum_of_caches(attributes) for path, _, attributes, _ in self._layers}
        for name, value in settings.items():
            path, colon, key = name.rpartition(":")
            if not colon or path not in layers:
                continue
            is_alike = settings.get(f"{path}?", caches[path]) == caches[path]
            is_wanted = is_training if key == "training" else is_alike or type(value) is float
            if is_wanted and {type(value), type(getattr(layers[path], key, None))} <= SETTING_TYPES:
                vars(layers[path])[key] = value
        for name, parameter, *own in self._parameters:
            requires_grad, has_grad = settings.get(f"{name}!", own[1:])
            _set_gradient(parameter, requires_grad, has_grad if is_training else own[2])

    def _float_tensors(self) -> list[tuple[str, Any]]:
        tensors = *self.target.named_parameters(), *self.target.named_buffers()
        return [(name, x) for name, x in tensors if x.is_floating_point()]


def with_other_buffers(module: Any, state: Any) -> Any:
    """Adds to a module's state dict the buffers that it leaves out."""
    others = {
        name: _torch_private.buffers_of(layer)[key]
        for name, layer, key in _buffer_slots(module)
        if key in _torch_private.unsaved_buffers_of(layer)
    }
    if others:
        state[_OTHER_BUFFERS] = others
    return state


def load_other_buffers(module: Any, state: Any) -> None:
    """Takes them out of `state` again."""
    for name, given in state.pop(_OTHER_BUFFERS, {}).items():
        path, _, key = name.rpartition(".")
        layer = module.get_submodule(path)
        if not _is_same(given, buffer := getattr(layer, key, None)):
            layer.register_buffer(key, _cast_like(given, buffer), persistent=False)


def _check_layers(settings: dict[str, Any], layers: dict[str, Any]) -> None:
    """Raises if training has replaced a layer, which `load_state_dict` would not notice."""
    for path, layer in layers.items():
        own = _describe(layer)
        saved = settings.get(f"{path}=", own)
        # One with weights may be converted anew by each call of the training function.
        if saved != own and not _torch_private.parameter_slots_of(layer):
            raise TypeError(
                f"training has made its layer {path!r} a {saved}, but this rank has a {own}. "
                "Make every layer at the start, and choose among them in forward()"
            )


def _describe(layer: Any) -> str:
    length = f" of {len(layer)}" if isinstance(layer, torch.nn.Sequential) else ""
    return f"{type(layer).__name__}{length}"


def _checksum_of_caches(attributes: dict[str, Any]) -> int:
    """Checksums what a layer holds that no State keeps, apart from its activations."""
    parts = []
    for key in sorted(attributes.keys() - _ATTRIBUTES_OF_EVERY_LAYER):
        if type(value := attributes[key]) in SETTING_TYPES:
            continue
        items = list(value.values()) if isinstance(value, dict) else value
        for x in items if isinstance(items, list | tuple) else [value]:
            if not (torch.is_tensor(x) and x.requires_grad):
                is_array = type(x) in (torch.Tensor, np.ndarray) and spec_of(x)
                parts.append(checksum(x) if is_array else type(x).__name__)
    return zlib.crc32(repr(parts).encode())


def _set_gradient(parameter: Any, requires_grad: bool, has_grad: bool) -> None:
    if parameter.requires_grad != requires_grad:
        parameter.requires_grad_(requires_grad)
    # Optimizers pass over a missing gradient, but apply momentum and decay with one of zeros.
    if has_grad == (parameter.grad is None):
        parameter.grad = torch.zeros_like(parameter) if has_grad else None


def _buffer_slots(module: Any) -> Iterator[tuple[str, Any, str]]:
    """The full name, the layer and the key of each buffer, also of one that is None."""
    for path, layer in module.named_modules(remove_duplicate=False):
        for key, _ in _torch_private.buffers_of(layer).items():
            yield f"{path}.{key}" if path else key, layer, key


def _is_alike(a: Any, b: Any) -> bool:
    if not all(torch.is_tensor(x) and is_dense(x) and x.numel() for x in (a, b)):
        return False
    return bool((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device))


def _is_same(a: Any, b: Any) -> bool:
    return all(torch.is_tensor(x) and is_dense(x) for x in (a, b)) and locate(a) == locate(b)


def _cast_like(given: Any, buffer: Any) -> Any:
    """Keeps the script's device and precision, as `load_state_dict` would."""
    if given is None or buffer is None or buffer.is_meta:
        return given
    is_cast = given.is_floating_point() and buffer.is_floating_point()
    return given.to(buffer.device, buffer.dtype if is_cast else given.dtype)
