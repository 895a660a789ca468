"""The arrays and tensors of a snapshot, which lie side by side in one block of bytes."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kungfu.collective._arrays._dtypes import from_numpy, to_numpy

_ALIGNMENT_BYTES = 64


class Spec(NamedTuple):
    """What it takes to make an array anew. Part of the checkpoint format."""

    kind: str  # "numpy", "tensor" or "parameter"
    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    device: str = "cpu"
    requires_grad: bool = False
    strides: tuple[int, ...] | None = None  # of a tensor that is not contiguous

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def spec_of(x: Any) -> Spec | None:
    """None for anything but a block of plain elements."""
    kind = type(x)
    if kind is np.ndarray or kind is np.memmap:
        if x.dtype.hasobject or not x.itemsize:
            return None
        return Spec("numpy", from_numpy(x.dtype).name, x.shape, x.itemsize)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return None
    if torch.nn.parameter.is_lazy(x):
        raise TypeError("a lazy parameter has no elements yet. Run a forward pass first")
    is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or x.layout != torch.strided or x.is_quantized or x.is_nested or x.is_meta:
        return None
    return Spec(
        "parameter" if isinstance(x, torch.nn.Parameter) else "tensor",
        str(x.dtype).removeprefix("torch."),
        tuple(x.shape),
        x.element_size(),
        "cpu" if x.is_cpu else x.device.type,
        x.requires_grad,
        # Fused optimizers need their state laid out as its parameter is.
        None if x.is_contiguous() else torch.empty_like(x, device="meta").stride(),
    )


class Block:
    """Room for some arrays. It is kept from one snapshot to the next but one."""

    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self.data = self._memory
        self._views: list[Any] = []

    def lay_out(self, specs: list[Spec]) -> None:
        if specs == self.specs:
            return
        starts = [0]
        for spec in specs:
            starts.append(starts[-1] + -(-spec.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES)
        self.specs = []
        if not starts[-1] <= self._memory.size <= 2 * starts[-1]:
            self._memory = np.zeros(starts[-1], np.uint8)
        self.data = self._memory[: starts[-1]]
        self._views = [
            _view(self.data[start : start + spec.nbytes], spec)
            for start, spec in zip(starts, specs, strict=False)
        ]
        self.specs = specs

    def fill(self, arrays: list[Any]) -> None:
        for view, array in zip(self._views, arrays, strict=True):
            if type(view) is np.ndarray:
                np.copyto(view, array)
            else:
                view.copy_(array.detach())

    def pour(self, index: int, target: Any) -> Any:
        """Returns `target` with the values of an array, or a new one if they do not fit in it."""
        spec, view = self.specs[index], self._views[index]
        fits = _can_hold(target, spec)
        if spec.kind == "numpy":
            if not fits:
                return view.copy()
            np.copyto(target, view)
            return target
        torch = sys.modules["torch"]
        if not fits:
            target = _new_tensor(torch, spec, view.dtype)
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(view)
        return target


def _view(data: NDArray[np.uint8], spec: Spec) -> Any:
    if spec.kind == "numpy":
        return np.ndarray(spec.shape, to_numpy(spec.dtype), data)
    import torch

    dtype = vars(torch)[spec.dtype]
    # A view made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        if not data.size:
            return torch.empty(spec.shape, dtype=dtype, device="cpu")
        return torch.frombuffer(data.data, dtype=dtype).view(spec.shape)


def _can_hold(target: Any, spec: Spec) -> bool:
    own = spec_of(target)
    if own is None or (own.kind == "numpy") != (spec.kind == "numpy"):
        return False
    if (own.dtype, own.shape) != (spec.dtype, spec.shape):
        return False
    if own.kind == "numpy" and not target.flags.writeable:
        return False
    strides = target.strides if own.kind == "numpy" else target.stride()
    return not spec.nbytes or all(s or n < 2 for s, n in zip(strides, spec.shape, strict=True))


def _new_tensor(torch: Any, spec: Spec, dtype: Any) -> Any:
    device = "cuda" if spec.device == "cuda" and torch.cuda.is_available() else "cpu"
    if spec.strides is None:
        tensor = torch.empty(spec.shape, dtype=dtype, device=device)
    else:
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device)
    if spec.kind == "parameter":
        return torch.nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)
