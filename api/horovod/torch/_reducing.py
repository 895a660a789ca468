"""Horovod's all-reduce and reduce-scatter. A trailing underscore means in place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kungfu import KungFuError
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of
from kungfu.horovod._reduce_ops import Average, Sum, op_name, scatter_op_name
from kungfu.horovod.torch._compression import Compression
from kungfu.horovod.torch._handles import (
    blocking,
    check_dense,
    new_handle,
    part_name,
    synchronize,
    ungrouped,
)
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._collectives import all_gather, reduction_gradient, with_gradients
from kungfu.torch._reduction._unbucketed import start_sparse_sum

__all__ = [
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
]


def _allreduce_starter(*, in_place: bool) -> Callable[..., int]:
    def start(
        tensors: Sequence[Any],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        wanted, tracker = op_name(op, average), tracker_of(group_of(process_set))
        inputs, sent, divisor = _for_sending(tensors, wanted, prescale_factor, tracker.group.size())
        outs, name = inputs if in_place else None, name or None
        if sent == "adasum":
            call = tracker.start("adasum", inputs, name=name, out=outs)
        elif len(inputs) == 1:
            call = tracker.start("all_reduce", inputs[0], op=sent, name=name, out=outs and outs[0])
        else:
            call = tracker.start("grouped_all_reduce", inputs, op=sent, name=name, out=outs)

        def finish(raw: Any) -> list[Any]:
            totals = [raw] if isinstance(raw, torch.Tensor) else raw
            results = _finished(totals, tensors, postscale_factor, divisor)
            if not in_place:
                return results
            for tensor, result in zip(tensors, results, strict=True):
                if result.data_ptr() != tensor.data_ptr():
                    tensor.detach().copy_(result)
            return list(tensors)

        return new_handle([call], finish)

    start.__name__ = start.__qualname__ = "grouped_allreduce_async" + "_" * in_place
    return start


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """The average, or another `op`, over the ranks. Differentiable."""
    wanted = op_name(op, average)
    if average is not None:
        op = Average if average else Sum
    options = op, prescale_factor, postscale_factor, process_set

    def backward(inputs: list[Any], grads: Sequence[Any]) -> list[Any]:
        if wanted in ("avg", "sum", "adasum"):
            return grouped_allreduce(grads, None, None, Compression.none, *options)
        factor, group = prescale_factor * postscale_factor, group_of(process_set)
        return [
            reduction_gradient(grad, x * prescale_factor, wanted, group) * factor
            for grad, x in zip(grads, inputs, strict=True)
        ]

    return _run_compressed(
        lambda xs: grouped_allreduce_async(xs, None, name, *options), backward, tensors, compression
    )


def grouped_reducescatter_async(
    tensors: Sequence[Any],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    wanted, tracker = scatter_op_name(op), tracker_of(group_of(process_set))
    inputs, sent, divisor = _for_sending(tensors, wanted, prescale_factor, tracker.group.size())
    if not all(x.dim() for x in inputs):
        raise KungFuError("reducescatter shares out rows, and a scalar has none. Use allreduce.")
    calls = [
        tracker.start("reduce_scatter", x, op=sent, name=part_name(name, index))
        for index, x in enumerate(inputs)
    ]
    return new_handle(calls, lambda *totals: _finished(totals, tensors, postscale_factor, divisor))


def grouped_reducescatter(
    tensors: Sequence[Any],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """This rank's rows of the average or sum. The first ranks get any extra. Differentiable."""
    options = name, op, process_set, prescale_factor, postscale_factor

    def backward(inputs: list[Any], grads: Sequence[Any]) -> list[Any]:
        # Horovod's gradient, which is the set's size times that of `kungfu.torch.reduce_scatter`.
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        group = group_of(process_set)
        return [all_gather(grad * factor, concat=True, group=group) for grad in grads]

    return _run_compressed(
        lambda xs: grouped_reducescatter_async(xs, *options), backward, tensors, compression
    )


grouped_allreduce_async = _allreduce_starter(in_place=False)
grouped_allreduce_async_ = _allreduce_starter(in_place=True)
grouped_allreduce_ = blocking(grouped_allreduce_async_)
allreduce = ungrouped(grouped_allreduce)
allreduce_ = ungrouped(grouped_allreduce_)
allreduce_async = ungrouped(grouped_allreduce_async)
allreduce_async_ = ungrouped(grouped_allreduce_async_)
reducescatter = ungrouped(grouped_reducescatter)
reducescatter_async = ungrouped(grouped_reducescatter_async)


def sparse_allreduce_async(
    tensor: Any, name: str, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Any]:
    """Returns a function that waits for the sparse sum or average."""
    if op_name(op) not in ("avg", "sum"):
        raise ValueError("a sparse all-reduce takes op=hvd.Average or op=hvd.Sum")
    if not getattr(tensor, "is_sparse", False):
        raise TypeError("sparse_allreduce_async takes a sparse COO tensor. Use allreduce_async.")
    return start_sparse_sum(tracker_of(group_of(process_set)), tensor, name or None, op_name(op))


def _run_compressed(start: Any, backward: Any, xs: Sequence[Any], compressor: Any) -> list[Any]:
    """Runs `start(inputs)` on compressed inputs, with `backward(inputs, grads)` as its gradient."""
    pairs = [compressor.compress(x) for x in xs]
    inputs = [compressed for compressed, _ in pairs]
    results = with_gradients(
        lambda *sent: synchronize(start(sent)), lambda *grads: backward(inputs, grads), *inputs
    )
    return [compressor.decompress(y, ctx) for y, (_, ctx) in zip(results, pairs, strict=True)]


def _for_sending(xs: Sequence[Any], op: str, factor: float, size: int) -> tuple[Any, str, int]:
    """The inputs, op and divisor. An average with integers goes as a sum, in wider types."""
    inputs = [_scaled(x, factor) for x in xs]
    if op != "avg" or not any(map(_is_integer, inputs)):
        return inputs, op, 1
    wide = [
        x.to(torch.int64 if _is_integer(x) else torch.promote_types(x.dtype, torch.float32))
        for x in inputs
    ]
    return wide, "sum", size


def _finished(totals: Sequence[Any], xs: Sequence[Any], factor: float, divisor: int) -> list[Any]:
    """Scales and divides the results, and gives them the dtypes of `xs`."""
    ys = [_scaled(total, factor) for total in totals]
    if divisor != 1:
        ys = [y.div(divisor, rounding_mode="trunc" if _is_integer(y) else None) for y in ys]
    return [y.to(x.dtype) for x, y in zip(xs, ys, strict=True)]


def _scaled(tensor: Any, factor: float) -> Any:
    """The tensor times `factor`, with integers cut towards zero. A factor of 1 copies nothing."""
    check_dense(tensor)
    tensor = tensor.detach()
    if factor == 1:
        return tensor
    return (tensor.double() * factor).to(tensor.dtype) if _is_integer(tensor) else tensor * factor


def _is_integer(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
