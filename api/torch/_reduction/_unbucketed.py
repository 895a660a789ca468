"""Gradients that fit no bucket: sparse ones, and those that the user's own code compresses."""

from collections.abc import Callable
from typing import Any

import torch

from kungfu.torch._calls._tracker import CallTracker
from kungfu.torch._reduction._bucket import ReductionOptions
from kungfu.torch._reduction._slot import gradient_dtype


def start_sparse_sum(tracker: CallTracker, x: Any, name: str | None, op: str) -> Callable[[], Any]:
    """Gathers every rank's entries. The function returned waits for their sum or average."""
    x = x.detach().coalesce()
    parts = {"indices": x.indices().T.contiguous(), "values": x.values()}
    handles = [
        tracker.start("all_gather", part, concat=True, name=name and f"{name}/{kind}")
        for kind, part in parts.items()
    ]

    def finish() -> Any:
        indices, values = (handle.wait() for handle in handles)
        if op == "avg":
            values = values / tracker.group.size()
        return torch.sparse_coo_tensor(indices.T, values, x.shape, check_invariants=True).coalesce()

    return finish


def sparse_gradient(parameter: Any, sparse_dimensions: int) -> Any:
    """The parameter's gradient, or one with no entries."""
    if parameter.grad is not None:
        return parameter.grad
    indices = parameter.new_empty((sparse_dimensions, 0), dtype=torch.int64)
    shape = (0, *parameter.shape[sparse_dimensions:])
    values = parameter.new_empty(shape, dtype=gradient_dtype(parameter))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def _dense_gradient(parameter: Any) -> Any:
    if parameter.grad is None:
        return torch.zeros_like(parameter, dtype=gradient_dtype(parameter))
    return parameter.grad.detach().to_dense()


def reduce_uncompressed(tracker: CallTracker, parameter: Any, op: str) -> Any:
    result = torch.empty_like(parameter, dtype=gradient_dtype(parameter))
    purpose = "a gradient too large for fp16"
    return tracker.run("all_reduce", _dense_gradient(parameter), op=op, out=result, purpose=purpose)


def start_compressed(
    tracker: CallTracker, parameter: Any, name: str, options: ReductionOptions
) -> Callable[[], Any]:
    compressor, predivide = options.compressor, options.predivide
    compressed, context = compressor.compress(_dense_gradient(parameter) / predivide)
    handle = tracker.start("all_reduce", compressed, op=options.op, name=name)

    def finish() -> Any:
        # Fused optimizers need a gradient laid out as its parameter is.
        result = torch.empty_like(parameter, dtype=gradient_dtype(parameter))
        return torch.mul(compressor.decompress(handle.wait(), context), predivide, out=result)

    return finish
