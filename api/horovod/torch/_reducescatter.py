"""Horovod's reduce-scatter. The first ranks get the rows that are left over."""

from collections.abc import Callable, Sequence
from typing import Any

from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of
from kungfu.horovod._reduce_ops import Average, Sum, op_name
from kungfu.horovod.torch._compression import Compression
from kungfu.horovod.torch._handles import new_handle, part_name, synchronize
from kungfu.horovod.torch._scaling import finished, for_sending
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._collectives import all_gather, with_gradients


def _start(
    tensors: Sequence[Any],
    name: str | None,
    op: int,
    process_set: ProcessSet,
    prescale: float,
    postscale: float,
    pick: Callable[[list[Any]], Any],
) -> int:
    if (wanted := op_name(op)) not in ("avg", "sum"):
        raise ValueError("reducescatter takes op=hvd.Average or op=hvd.Sum")
    tracker = tracker_of(group_of(process_set))
    inputs, sent = for_sending(tensors, wanted, prescale)
    divisor = 1 if sent == wanted else tracker.group.size()
    calls = [
        tracker.start("reduce_scatter", x, op=sent, name=part_name(name, index))
        for index, x in enumerate(inputs)
    ]

    def finish(*results: Any) -> Any:
        pairs = zip(results, tensors, strict=True)
        return pick([finished(y, x.dtype, divisor, postscale) for y, x in pairs])

    return new_handle(calls, finish)


def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    factors = prescale_factor, postscale_factor
    return _start([tensor], name, op, process_set, *factors, lambda results: results[0])


def grouped_reducescatter_async(
    tensors: Sequence[Any],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    return _start(tensors, name, op, process_set, prescale_factor, postscale_factor, list)


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's rows of the average or sum. Differentiable."""
    factors = prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], name, compression, op, process_set, *factors)[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    options = name, op, process_set, prescale_factor, postscale_factor

    def backward(*grads: Any) -> list[Any]:
        # Horovod's gradient, which is the set's size times that of `kungfu.torch.reduce_scatter`.
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        group = group_of(process_set)
        return [all_gather(grad * factor, concat=True, group=group) for grad in grads]

    results = with_gradients(
        lambda *xs: synchronize(grouped_reducescatter_async(xs, *options)),
        backward,
        *(compressed for compressed, _ in pairs),
    )
    return [compression.decompress(y, ctx) for y, (_, ctx) in zip(results, pairs, strict=True)]
