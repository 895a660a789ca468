"""PyTorch's reductions, as operations."""

from collections.abc import Sequence
from functools import reduce as fold
from typing import Any

import torch

from kungfu._backend._operations._composition import agree, not_last
from kungfu._backend._operations._tensors import (
    Tensor,
    check_list,
    check_size,
    concatenate,
    fill,
    flatten,
    plain,
    write_back,
)
from kungfu._frameworks._torch_private import premul_factor
from kungfu.collective import operations
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Operation

_NATIVE = {"SUM": "sum", "AVG": "avg", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def all_reduce(group: RankLayout, tensor: Tensor, op: Any) -> Operation[None]:
    if tensor.is_sparse:
        return (yield from _all_reduce_sparse(group, tensor, op))
    flat = flatten(tensor)
    if (name := op.op.name) in _BITWISE:
        yield from _agree_bitwise("all_reduce", name, flat)
        parts = yield from operations.all_gather(group, flat)
        return fill([tensor], [fold(_BITWISE[name], parts)])
    source, native = _as_native(flat, op, name)
    yield from operations.all_reduce(group, source, op=native, out=flat)
    write_back(tensor, flat)


def all_reduce_coalesced(group: RankLayout, tensors: Sequence[Tensor], op: Any) -> Operation[None]:
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise ValueError("all_reduce_coalesced needs one or more tensors, all of one dtype")
    fused = concatenate(tensors)
    yield from all_reduce(group, fused, op)
    fill(tensors, fused.split([tensor.numel() for tensor in tensors]))


def reduce(group: RankLayout, tensor: Tensor, op: Any, root: int) -> Operation[None]:
    flat = flatten(tensor)
    if (name := op.op.name) in _BITWISE:
        yield from _agree_bitwise("reduce", name, flat)
        if (parts := (yield from operations.gather(group, flat, root=root))) is not None:
            fill([tensor], [fold(_BITWISE[name], parts)])
        return
    source, native = _as_native(flat, op, name)
    yield from operations.reduce(group, source, op=native, root=root, out=flat)
    if group.rank == root:
        write_back(tensor, flat)


def reduce_scatter(
    group: RankLayout, output: Tensor, tensors: Sequence[Tensor], op: Any
) -> Operation[None]:
    check_list("reduce_scatter", tensors, group.size, output)
    return reduce_scatter_single(group, output, concatenate(tensors), op)


def reduce_scatter_single(
    group: RankLayout, output: Tensor, tensor: Tensor, op: Any
) -> Operation[None]:
    check_size("reduce_scatter", "its input", tensor, output, group.size)
    flat = flatten(tensor)
    if (name := op.op.name) in _BITWISE:
        yield from _agree_bitwise("reduce_scatter", name, flat)
        parts = yield from operations.all_to_all(group, flat.view(group.size, output.numel()))
        return fill([output], [fold(_BITWISE[name], parts)])
    source, native = _as_native(flat, op, name)
    yield from operations.reduce_scatter(group, source, op=native, out=(out := flatten(output)))
    write_back(output, out)


def _as_native(flat: Tensor, op: Any, name: str) -> tuple[Tensor, str]:
    if name == "PREMUL_SUM":
        return flat.clone().mul_(premul_factor(op)), "sum"
    if name not in _NATIVE:
        raise ValueError(f"ReduceOp.{name} is not supported")
    return flat, _NATIVE[name]


def _agree_bitwise(call: str, name: str, flat: Tensor) -> Operation[None]:
    if flat.is_floating_point() or flat.is_complex():
        raise TypeError(f"ReduceOp.{name} needs an integer or bool tensor, not {flat.dtype}")
    return agree(call, f"{_dtype_name(flat)}[{flat.numel()}]", name)


def _all_reduce_sparse(group: RankLayout, tensor: Tensor, op: Any) -> Operation[None]:
    if op.op.name != "SUM":
        raise ValueError(f"a sparse all_reduce takes only ReduceOp.SUM, not {op.op.name}")
    own = plain(tensor, allow_sparse=True).coalesce()
    indices, values = own.indices().t().contiguous(), own.values()
    shape, layout = tuple(own.shape), f"{own.sparse_dim()} sparse dimension(s)"
    yield from agree("all_reduce", f"{_dtype_name(own)}{list(shape)} with {layout}")
    indices = yield from not_last(operations.all_gather(group, indices, concat=True))
    values = yield from operations.all_gather(group, values, concat=True)
    total = torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
