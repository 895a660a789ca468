"""PyTorch's collectives that do no arithmetic, as operations."""

import math

from kungfu._backend._operations._tensors import (
    Tensor,
    Tensors,
    check_list,
    check_parts,
    check_size,
    concatenate,
    flatten,
    split_into,
    write_back,
)
from kungfu.collective import Collective, MismatchError, operations
from kungfu.collective.arguments import check_rank
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import EngineRequest, Operation, Signature, share_numbers
from kungfu.transport.arrays import read_array, write_array


def broadcast(group: RankLayout, tensor: Tensor, root: int) -> Operation[None]:
    flat = flatten(tensor)
    if group.rank == root and not flat.is_contiguous():
        flat = flat.contiguous()  # It may be expanded, and so not writable.
    yield from operations.broadcast(group, flat, root=root, out=flat)
    if group.rank != root:
        write_back(tensor, flat)


def all_gather(group: RankLayout, outputs: Tensors, tensor: Tensor) -> Operation[None]:
    if (uneven := check_parts("all_gather", outputs, group, tensor)) is None:
        return split_into(outputs, (yield from operations.all_gather(group, flatten(tensor))))
    flat, rows = flatten(tensor), tuple(output.numel() for output in outputs)
    source, target = read_array(flat), write_array(out := flat.new_empty(sum(rows)))
    signature = Signature(
        "all_gather", Collective.ALL_GATHER, source.dtype, rows=rows, detail=uneven
    )
    yield EngineRequest(signature, source, target)
    target.result()
    split_into(outputs, out)


def all_gather_single(group: RankLayout, output: Tensor, tensor: Tensor) -> Operation[None]:
    check_size("all_gather", "its output", output, tensor, group.size)
    out = flatten(output)
    yield from operations.all_gather(
        group, flatten(tensor), out=out.view(group.size, tensor.numel())
    )
    write_back(output, out)


def all_gather_coalesced(
    group: RankLayout, outputs: list[Tensors], tensors: Tensors
) -> Operation[None]:
    """Gives `outputs[r][i]` rank r's `tensors[i]`."""
    call = "all_gather_coalesced"
    if not tensors or [len(each) for each in outputs] != [len(tensors)] * group.size:
        raise ValueError(
            f"{call} needs one or more inputs, and as many outputs for each of {group.size} ranks"
        )
    for index, tensor in enumerate(tensors):
        check_list(call, [each[index] for each in outputs], group.size, tensor)
    rows = yield from operations.all_gather(group, concatenate(tensors))
    split_into([output for each in outputs for output in each], rows)


def gather(group: RankLayout, outputs: Tensors, tensor: Tensor, root: int) -> Operation[None]:
    if group.rank == root:
        check_list("gather", outputs, group.size, tensor)
    if (rows := (yield from operations.gather(group, flatten(tensor), root=root))) is not None:
        split_into(outputs, rows)


def gather_single(group: RankLayout, output: Tensor, tensor: Tensor, root: int) -> Operation[None]:
    if group.rank != root:
        return (yield from gather(group, [], tensor, root))
    check_size("gather", "its output", output, tensor, group.size)
    out = flatten(output)
    rows = out.view(group.size, tensor.numel())
    yield from operations.gather(group, flatten(tensor), root=root, out=rows)
    write_back(output, out)


def scatter(group: RankLayout, output: Tensor, tensors: Tensors, root: int) -> Operation[None]:
    # Unlike in kf.scatter, every rank knows the size, so one request does it.
    source = None
    if group.rank == check_rank(root, group.size, "src"):
        check_list("scatter", tensors, group.size, output)
        source = read_array(concatenate(tensors).view(group.size, output.numel()))
    target = write_array(out := flatten(output))
    shape = (group.size, output.numel())
    signature = Signature("scatter", Collective.SCATTER, target.dtype, shape, None, root)
    yield EngineRequest(signature, source, target)
    target.result()
    write_back(output, out)


def all_to_all(group: RankLayout, outputs: Tensors, tensors: Tensors) -> Operation[None]:
    check_list("all_to_all", outputs, group.size, None)
    check_list("all_to_all", tensors, group.size, None)
    sent, expected = ([tensor.numel() for tensor in each] for each in (tensors, outputs))
    out = outputs[0].new_empty(sum(expected))
    yield from _exchange(group, out, concatenate(tensors), expected, sent)
    split_into(outputs, out)


def all_to_all_single(
    group: RankLayout, output: Tensor, tensor: Tensor, rows_in: list[int], rows_out: list[int]
) -> Operation[None]:
    expected = _counts(output, rows_in, group.size, "output")
    sent = _counts(tensor, rows_out, group.size, "input")
    out = flatten(output)
    yield from _exchange(group, out, flatten(tensor), expected, sent)
    write_back(output, out)


def _counts(tensor: Tensor, rows: list[int], size: int, what: str) -> list[int]:
    if not tensor.dim():
        raise ValueError(f"all_to_all works along the first axis, and its {what} has none")
    rows = list(rows) or [len(tensor) // size] * size
    if len(rows) != size or min(rows) < 0 or sum(rows) != len(tensor):
        raise ValueError(
            f"all_to_all cannot split the {len(tensor)} rows of its {what} among {size} ranks as "
            f"{rows}. Pass {what}_split_sizes, the number of rows for each rank."
        )
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]


def _exchange(
    group: RankLayout, out: Tensor, flat: Tensor, expected: list[int], sent: list[int]
) -> Operation[None]:
    """An all-to-all that first checks that each sender's splits are what its receiver expects."""
    source = read_array(flat)
    target = write_array(out, source.dtype)
    detail = f"{source.dtype.name} elements"
    table = yield from share_numbers(group, "all_to_all", sent + expected, detail, None, None)
    sends, expects = table[:, : group.size], table[:, group.size :].T
    for src, dst in zip(*(sends != expects).nonzero(), strict=True):
        raise MismatchError(
            f"all_to_all does not match across ranks: rank {src} sends {sends[src, dst]} elements "
            f"to rank {dst}, which expects {expects[src, dst]}.\n"
            "Each rank's output splits must be what the others send it."
        )
    rows = tuple(sends.ravel().tolist())
    signature = Signature(
        "all_to_all", Collective.ALL_TO_ALL, source.dtype, rows=rows, detail=detail
    )
    yield EngineRequest(signature, source, target)
    target.result()
