"""Joins arrays of one dtype into one, and shares out a result."""

import sys

import numpy as np

from kungfu.transport.arrays._access import update_array
from kungfu.transport.arrays._torch import GpuTensorView, on_stream
from kungfu.transport.arrays._view import View


def fuse(sources: list[View], targets: list[View]) -> View:
    """The sources end to end. That is on the host, unless all are tensors on one GPU."""
    views = [view for view in (*sources, *targets) if isinstance(view, GpuTensorView)]
    if len(views) == 2 * len(sources) and len({view.flat.device for view in views}) == 1:
        return update_array(sys.modules["torch"].cat([view.flat for view in views[: len(sources)]]))
    rest = fused = np.empty(sum(source.nbytes for source in sources), np.uint8)
    for source in sources:
        source.copy_to(rest[: source.nbytes])
        rest = rest[source.nbytes :]
    return update_array(fused)


def unfuse(fused: View, targets: list[View]) -> None:
    """Gives each target its part of what `fuse` made."""
    if isinstance(fused, GpuTensorView):
        parts = fused.flat.split([target.count for target in targets])
        with on_stream(fused.stream), sys.modules["torch"].inference_mode():
            for target, part in zip(targets, parts, strict=True):
                assert isinstance(target, GpuTensorView)
                target.flat.copy_(part)
        return
    rest = fused.bytes()
    for target in targets:
        target.copy_from(rest[: target.nbytes])
        rest = rest[target.nbytes :]
