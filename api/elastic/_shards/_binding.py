"""Splits a bound object's state dict into a *tree* and local parts, and loads one from those.

A tree is the state dict with a placeholder for each `DTensor`. It is part of the checkpoint format.
A placeholder is the tuple `("kungfu sharded", key, shape, dtype, dimensions)`. The key names the
tensor in the shards, and `dimensions` has the sharded dimension, or None, for each of the mesh's. A
scheduler's tree also has its optimizer's rates, under "kungfu_rates".
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

from kungfu._frameworks._torch_optimizers import load_optimizer, parameters_of
from kungfu._frameworks._torch_tensors import (
    constant,
    constant_name,
    is_dtensor,
    is_module,
    is_parameter,
    is_tensor,
    without_ddp,
)
from kungfu.elastic._shards._store import Offsets, Parts

_SHARDED, _RATES = "kungfu sharded", "kungfu_rates"
_Path = tuple[Any, ...]


def split(objects: dict[str, Any]) -> tuple[dict[str, Any], Parts | None]:
    """The objects' trees by name, and this rank's parts, which are None if nothing is sharded."""
    keys: dict[int, tuple[str, Any]] = {}  # Tied weights are stored once.

    def take(path: _Path, x: Any) -> Any:
        if not is_dtensor(x):
            return x.detach() if is_parameter(x) else x
        key = keys.setdefault(id(x), ("/".join(map(str, path)), x))[0]
        dimensions = [getattr(placement, "dim", None) for placement in x.placements]
        return _SHARDED, key, list(x.shape), constant_name(x.dtype), dimensions

    trees = {name: _map(take, _state_of(x), (name,)) for name, x in objects.items()}
    return trees, _parts_of(dict(keys.values())) if keys else None


def prepare_load(name: str, target: Any, tree: Any) -> tuple[Parts, Callable[[], None]]:
    """The parts that the caller must fill, and a function that then loads `target`."""
    own: dict[_Path, Any] = {}
    _map(own.__setitem__, _state_of(target), (name,))
    tensors: dict[str, Any] = {}
    is_optimizer = isinstance(target, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))
    parameters = dict(enumerate(parameters_of(target))) if is_optimizer else {}

    def place(path: _Path, saved: Any) -> Any:
        present: Any = own.get(path)
        parameter: Any = parameters.get(path[2]) if len(path) > 3 and path[1] == "state" else None
        if is_tensor(present) and present.is_meta:
            raise ValueError(f"its {path[-1]} has no memory. Call to_empty() first")
        if _is_placeholder(saved):
            _, key, shape, dtype, dimensions = saved
            if key not in tensors:
                tensors[key] = _tensor_for(present, parameter, shape, constant(dtype), dimensions)
            return tensors[key]
        like: Any = parameter if present is None else present
        if is_tensor(saved) and is_dtensor(like) and saved.shape == like.shape:
            from torch.distributed.tensor import distribute_tensor

            return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None)
        return saved

    state = _map(place, tree, (name,))

    def load() -> None:
        if is_module(module := without_ddp(target)):
            _modules().load_other_buffers(module, state)
            module.zero_grad()
        elif _is_scheduler(target):  # Making it has set the rates of the first step.
            for group, rate in zip(target.optimizer.param_groups, state.pop(_RATES), strict=True):
                group["lr"] = rate
        if is_optimizer:
            load_optimizer(target, state)
        else:
            module.load_state_dict(state)

    return _parts_of(tensors), load


def is_sharded(tree: Any) -> bool:
    found: list[bool] = []
    _map(lambda _, x: found.append(_is_placeholder(x)), tree, ())
    return any(found)


def _tensor_for(
    present: Any, parameter: Any, shape: list[int], dtype: Any, dimensions: list[int | None]
) -> Any:
    """The tensor that takes saved shards: the object's own, or one that is laid out like it."""
    import torch

    if is_tensor(present):
        if list(present.shape) != shape:
            raise ValueError(f"a tensor of {list(present.shape)} was saved with the shape {shape}")
        return present if present.dtype == dtype else torch.empty_like(present, dtype=dtype)
    if parameter is None:
        raise ValueError(
            "it lacks a tensor that was saved in shards. Make all of them at the start"
        )
    if list(parameter.shape) == shape:
        return torch.empty_like(parameter, dtype=dtype)
    if not is_dtensor(parameter):
        return torch.empty(shape, dtype=dtype, device=parameter.device)
    from torch.distributed import tensor as dt

    # Such as a statistic of each row.
    placements = [dt.Replicate() if dim is None else dt.Shard(dim) for dim in dimensions]
    return dt.empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)


def _parts_of(tensors: dict[str, Any]) -> Parts:
    parts = {}
    for key, x in tensors.items():
        local = x.detach().to_local() if is_dtensor(x) else x.detach()
        offsets = _offsets_of(key, x) if is_dtensor(x) else (0,) * x.dim()
        if local.numel():
            parts[key] = offsets, local
    return parts


def _offsets_of(key: str, x: Any) -> Offsets:
    if any(placement.is_partial() for placement in x.placements):
        raise TypeError(f"{key} is a DTensor whose sum is pending. Redistribute it first")
    (chunk,) = x.__create_chunk_list__()  # As torch.distributed.checkpoint asks.
    return tuple(chunk.offsets)


def _state_of(x: Any) -> Any:
    if _is_scheduler(x):
        return x.state_dict() | {_RATES: [group["lr"] for group in x.optimizer.param_groups]}
    if not is_module(module := without_ddp(x)):
        return x.state_dict()
    if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in module.modules()):
        raise TypeError("bind() takes models of fully_shard, and not of FullyShardedDataParallel")
    return _modules().with_other_buffers(module, module.state_dict(keep_vars=True))


def _modules() -> Any:
    from kungfu.elastic._snapshots._adapters import _module  # It imports torch.

    return _module


def _map(function: Callable[[_Path, Any], Any], tree: Any, path: _Path) -> Any:
    """Copies nested dicts, lists and tuples, with `function` of each leaf's path and value."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # with the versions that a module notes on its state dict
        for key, branch in tree.items():
            mapped[key] = _map(function, branch, (*path, key))
        return mapped
    if type(tree) in (list, tuple) and not _is_placeholder(tree):
        return type(tree)(_map(function, x, (*path, index)) for index, x in enumerate(tree))
    return function(path, tree)


def _is_scheduler(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.optim.lr_scheduler"), "LRScheduler", ()))


def _is_placeholder(x: Any) -> bool:
    return type(x) is tuple and len(x) == 5 and type(x[0]) is str and x[0] == _SHARDED
