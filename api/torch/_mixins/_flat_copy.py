"""Many tensors as one NumPy array, which is what `kungfu.algorithms` works on."""

from collections.abc import Sequence
from typing import Any

import torch

import kungfu as kf


class FlatCopy:
    """Host memory with room for tensors like `models`, in float32 unless one has more precision."""

    def __init__(self, models: Sequence[Any]) -> None:
        reals = [_real(tensor) for tensor in models]
        is_double = any(tensor.dtype == torch.float64 for tensor in reals)
        self.sizes = [tensor.numel() for tensor in reals]
        self.array = kf.empty(sum(self.sizes), "float64" if is_double else "float32")
        parts = torch.from_numpy(self.array).split(self.sizes)
        self._parts = [part.view(real.shape) for part, real in zip(parts, reals, strict=True)]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def read(self, tensors: Sequence[Any]) -> Any:
        """Copies the tensors in, and returns the array. None counts as zeros."""
        for part, tensor in zip(self._parts, tensors, strict=True):
            if tensor is None:
                part.zero_()
            else:
                part.copy_(_real(tensor.to_dense().resolve_conj()))
        return self.array

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def write(self, tensors: Sequence[Any]) -> None:
        for part, tensor in zip(self._parts, tensors, strict=True):
            if tensor is not None:
                _real(tensor).copy_(part)


def _real(tensor: Any) -> Any:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
