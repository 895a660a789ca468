"""Horovod's all-reduce in its eight forms. A trailing underscore means in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of
from kungfu.horovod._reduce_ops import op_name
from kungfu.horovod.torch._compression import Compression
from kungfu.horovod.torch._handles import new_handle, synchronize
from kungfu.horovod.torch._scaling import finished, for_sending
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._collectives import reduction_gradient, with_gradients
from kungfu.torch._reduction._unbucketed import start_sparse_sum


class _Allreduce(NamedTuple):
    """One all-reduce's options. `start` gives a handle, and `run` a result with a gradient."""

    op: str
    prescale: float
    postscale: float
    process_set: ProcessSet

    def start(
        self,
        tensors: Sequence[Any],
        name: str | None,
        *,
        in_place: bool = False,
        single: bool = False,
    ) -> int:
        tracker, name = tracker_of(group_of(self.process_set)), name or None
        inputs, op = for_sending(tensors, self.op, self.prescale)
        outs = inputs if in_place else None
        divisor = 1 if op == self.op else tracker.group.size()
        is_one_tensor = op != "adasum" and len(inputs) == 1
        if op == "adasum":
            call = tracker.start("adasum", inputs, name=name, out=outs)
        elif is_one_tensor:
            call = tracker.start("all_reduce", inputs[0], op=op, name=name, out=outs and outs[0])
        else:
            call = tracker.start("grouped_all_reduce", inputs, op=op, name=name, out=outs)

        def finish(raw: Any) -> Any:
            pairs = zip([raw] if is_one_tensor else raw, tensors, strict=True)
            results = [finished(y, x.dtype, divisor, self.postscale) for y, x in pairs]
            if in_place:
                for tensor, result in zip(tensors, results, strict=True):
                    if result.data_ptr() != tensor.data_ptr():
                        tensor.detach().copy_(result)
                results = list(tensors)
            return results[0] if single else results

        return new_handle([call], finish)

    def run(self, tensors: Sequence[Any], name: str | None, compression: Any) -> list[Any]:
        pairs = [compression.compress(tensor) for tensor in tensors]
        inputs = [compressed for compressed, _ in pairs]

        def backward(*grads: Any) -> list[Any]:
            if self.op in ("avg", "sum", "adasum"):
                return self.run(grads, None, Compression.none)
            factor, group = self.prescale * self.postscale, group_of(self.process_set)
            return [
                reduction_gradient(grad, x * self.prescale, self.op, group) * factor
                for grad, x in zip(grads, inputs, strict=True)
            ]

        results = with_gradients(lambda *xs: synchronize(self.start(xs, name)), backward, *inputs)
        return [compression.decompress(y, ctx) for y, (_, ctx) in zip(results, pairs, strict=True)]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The average, or another `op`, of every rank's tensor. Differentiable."""
    how = _Allreduce(op_name(op, average), prescale_factor, postscale_factor, process_set)
    return how.run([tensor], name, compression)[0]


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
    """As `allreduce`, for a list of tensors in one call."""
    how = _Allreduce(op_name(op, average), prescale_factor, postscale_factor, process_set)
    return how.run(tensors, name, compression)


def _without_gradient(public_name: str) -> Callable[..., Any]:
    """Makes one of the six forms that have no gradient. Horovod's name for it says what it does."""
    in_place = public_name.endswith("_")
    finish = (lambda handle: handle) if "async" in public_name else synchronize

    def single(
        tensor: Any,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        how = _Allreduce(op_name(op, average), prescale_factor, postscale_factor, process_set)
        return finish(how.start([tensor], name, in_place=in_place, single=True))

    def grouped(
        tensors: Sequence[Any],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        how = _Allreduce(op_name(op, average), prescale_factor, postscale_factor, process_set)
        return finish(how.start(tensors, name, in_place=in_place))

    form: Callable[..., Any] = grouped if public_name.startswith("grouped") else single
    form.__name__ = form.__qualname__ = public_name
    return form


allreduce_ = _without_gradient("allreduce_")
allreduce_async = _without_gradient("allreduce_async")
allreduce_async_ = _without_gradient("allreduce_async_")
grouped_allreduce_ = _without_gradient("grouped_allreduce_")
grouped_allreduce_async = _without_gradient("grouped_allreduce_async")
grouped_allreduce_async_ = _without_gradient("grouped_allreduce_async_")


def sparse_allreduce_async(
    tensor: Any, name: str, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Any]:
    """Returns a function that waits for the sparse sum or average."""
    if op_name(op) not in ("avg", "sum"):
        raise ValueError("a sparse all-reduce takes op=hvd.Average or op=hvd.Sum")
    if not getattr(tensor, "is_sparse", False):
        raise TypeError("sparse_allreduce_async takes a sparse COO tensor. Use allreduce_async.")
    return start_sparse_sum(tracker_of(group_of(process_set)), tensor, name or None, op_name(op))
