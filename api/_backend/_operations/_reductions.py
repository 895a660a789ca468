"""PyTorch's reductions, as operations."""

from functools import reduce as fold
from typing import Any

import torch

from kungfu._backend._operations._composition import amend, check_match, in_sequence
from kungfu._backend._operations._tensors import (
    Tensor,
    Tensors,
    check_parts,
    check_size,
    concatenate,
    dtype_name,
    flatten,
    split_into,
    untracked,
    write_back,
)
from kungfu.collective import operations
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Operation

_NATIVE = {"SUM": "sum", "AVG": "avg", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
# Each call's operation, and the one that fetches the parts of a bitwise op for torch to fold.
_CALLS: dict[str, tuple[Any, Any]] = {
    "all_reduce": (operations.all_reduce, operations.all_gather),
    "reduce": (operations.reduce, operations.gather),
    "reduce_scatter": (operations.reduce_scatter, operations.all_to_all),
}


def all_reduce(group: RankLayout, tensor: Tensor, op: Any) -> Operation[None]:
    if tensor.is_sparse:
        return _all_reduce_sparse(group, tensor, op)
    return _reduce("all_reduce", group, tensor, tensor, op)


def all_reduce_coalesced(group: RankLayout, tensors: Tensors, op: Any) -> Operation[None]:
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise ValueError("all_reduce_coalesced needs one or more tensors, all of one dtype")
    fused = concatenate(tensors)
    yield from all_reduce(group, fused, op)
    split_into(tensors, fused)


def reduce(group: RankLayout, tensor: Tensor, op: Any, root: int) -> Operation[None]:
    return _reduce("reduce", group, tensor, tensor, op, root=root)


def reduce_scatter(group: RankLayout, output: Tensor, tensors: Tensors, op: Any) -> Operation[None]:
    if (uneven := check_parts("reduce_scatter", tensors, group, output)) is None:
        return reduce_scatter_single(group, output, concatenate(tensors), op)
    reductions = [
        _reduce("reduce", group, output if root == group.rank else part, part, op, root=root)
        for root, part in enumerate(tensors)
    ]
    return in_sequence([check_match("reduce_scatter", uneven, op.op.name), *reductions])


def reduce_scatter_single(
    group: RankLayout, output: Tensor, tensor: Tensor, op: Any
) -> Operation[None]:
    check_size("reduce_scatter", "its input", tensor, output, group.size)
    return _reduce("reduce_scatter", group, output, tensor, op)


def _reduce(
    call: str, group: RankLayout, output: Tensor, tensor: Tensor, op: Any, **root: int
) -> Operation[None]:
    """Runs any of the three reductions. `output` stays as it is on ranks that get no result."""
    (reduction, gathering), flat, name = _CALLS[call], flatten(tensor), op.op.name
    if name in _BITWISE:
        if flat.is_floating_point() or flat.is_complex():
            raise TypeError(f"ReduceOp.{name} needs an integer or bool tensor, not {flat.dtype}")
        yield from check_match(call, f"{dtype_name(flat)}[{flat.numel()}]", name)
        if (parts := (yield from gathering(group, flat, **root))) is not None:
            split_into([output], fold(_BITWISE[name], parts.view(group.size, output.numel())))
        return
    out = flat if output is tensor else flatten(output)
    if name == "PREMUL_SUM":
        flat, name = flat.clone().mul_(op.__getstate__()[1]), "SUM"  # Its state has the factor.
    if name not in _NATIVE:
        raise ValueError(f"ReduceOp.{name} is not supported")
    if (yield from reduction(group, flat, op=_NATIVE[name], out=out, **root)) is not None:
        write_back(output, out)


def _all_reduce_sparse(group: RankLayout, tensor: Tensor, op: Any) -> Operation[None]:
    if op.op.name != "SUM":
        raise ValueError(f"a sparse all_reduce takes only ReduceOp.SUM, not {op.op.name}")
    own = untracked(tensor, allow_sparse=True).coalesce()
    indices, values = own.indices().t().contiguous(), own.values()
    shape, layout = tuple(own.shape), f"{own.sparse_dim()} sparse dimension(s)"
    yield from check_match("all_reduce", f"{dtype_name(own)}{list(shape)} with {layout}")
    indices = yield from amend(operations.all_gather(group, indices, concat=True), is_last=False)
    values = yield from operations.all_gather(group, values, concat=True)
    total = torch.sparse_coo_tensor(indices.t(), values, shape, check_invariants=False).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)
