"""Torch tensors, by raw pointer: `numpy()` refuses bfloat16 and pins the storage's size for good.

Torch is never imported here. Whoever holds a tensor has imported it already.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kungfu.native import DeviceMemory
from kungfu.transport.arrays._dtypes import TORCH_TYPES, DataType, from_torch
from kungfu.transport.arrays._view import READ, WRITE, Access, View, refuse_overlap

# The classes of tensor seen so far that keep their own elements.
TENSOR_CLASSES: set[type] = set()


class TensorView(View):
    __slots__ = ()
    is_tensor = True


class _WrittenTensorView(TensorView):
    __slots__ = ()

    def result(self) -> Any:
        return _mark_written(self.original)


class _FlatTensorView(TensorView):
    """A view of `flat`: the tensor's elements, or a contiguous copy that `result` writes back."""

    __slots__ = ("flat", "is_copy", "is_written", "stream")
    flat: Any
    is_copy: bool
    is_written: bool
    stream: Any  # torch's current one at the time of the call, or None on the CPU

    def placement(self) -> tuple[int, tuple[int, ...] | None]:
        strides = tuple(step * self.dtype.itemsize for step in self.original.stride())
        return self.original.data_ptr(), strides if self.is_copy else None

    def result(self) -> Any:
        if self.is_written and self.is_copy:
            # Inference mode is the one in which every tensor may be overwritten.
            with on_stream(self.stream), sys.modules["torch"].inference_mode():
                self.original.detach().copy_(self.flat.view(self.shape))
        return _mark_written(self.original) if self.is_written else self.original


class GpuTensorView(_FlatTensorView):
    __slots__ = ()
    follows_streams = True

    def order_own_work(self, order: Callable[[int], None]) -> bool:
        order(self.stream.cuda_stream)
        return True  # Torch reuses memory in the order of its stream.

    def order_callers_work(self, order: Callable[[int], None]) -> None:
        current = sys.modules["torch"].cuda.current_stream(self.stream.device)
        if current != self.stream:
            current.wait_stream(self.stream)


def _mark_written(tensor: Any) -> Any:
    """Lets autograd notice that a value it saved for the backward pass has been overwritten."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)
    return tensor


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Makes one of torch's streams current on this thread, unless it is None."""
    if stream is None:
        yield
        return
    cuda = sys.modules["torch"].cuda
    # The device first, or a new thread would make a context on GPU 0.
    with cuda.device(stream.device), cuda.stream(stream):
        yield


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def plain_memory(tensor: Any) -> tuple[Any, int, DataType, int] | None:
    """The storage, address, dtype and length of a CPU tensor that can be used where it lies."""
    try:
        is_dense = tensor.is_cpu and not tensor.is_nested and tensor.is_contiguous()
        if is_dense and not (tensor.is_neg() or tensor.is_conj()):
            dtype, count, address = TORCH_TYPES[tensor.dtype], tensor.numel(), tensor.data_ptr()
            # Holding the tensor is not enough: `tensor.data = other` would free the memory.
            storage = tensor.untyped_storage()
            if address and (tensor.storage_offset() + count) * dtype.itemsize <= storage.nbytes():
                return storage, address, dtype, count
    except (KeyError, RuntimeError):
        pass
    return None


def view_tensor(tensor: Any, access: Access) -> View:
    """Views a tensor of a class in TENSOR_CLASSES, with a fast path for plain CPU tensors."""
    if (found := plain_memory(tensor)) is None:
        return view_any_tensor(tensor, access)
    storage, address, dtype, count = found
    kind = TensorView if access is READ else _WrittenTensorView
    return kind(dtype, tuple(tensor.shape), count, count * dtype.itemsize, address, storage, tensor)


def view_any_tensor(tensor: Any, access: Access) -> View:
    torch = sys.modules["torch"]
    require_plain_tensor(tensor)
    dtype = from_torch(tensor.dtype)
    _refuse_missing_memory(tensor, dtype.itemsize)
    TENSOR_CLASSES.add(type(tensor))

    memory = tensor
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
        if access is not READ and tensor.numel():
            refuse_overlap(tensor.shape, tensor.stride(), 1)
        memory = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if access is not WRITE:
            memory.copy_(tensor.detach())

    count, address = memory.numel(), memory.data_ptr()
    nbytes = count * dtype.itemsize
    stream = device = None
    if tensor.is_cuda:
        stream = torch.cuda.current_stream(tensor.device)
        device = DeviceMemory(address, nbytes, tensor.device.index, stream.cuda_stream)
    storage = memory.untyped_storage()
    kind = _FlatTensorView if stream is None else GpuTensorView
    view = kind(dtype, tuple(tensor.shape), count, nbytes, address, storage, tensor, device)
    view.flat, view.stream = memory.detach().view(count), stream
    view.is_copy, view.is_written = memory is not tensor, access is not READ
    return view


def new_tensor(shape: tuple[int, ...], dtype: Any, device: Any) -> View:
    tensor = sys.modules["torch"].empty(shape, dtype=dtype, device=device)
    return view_tensor(tensor, READ)  # No one has seen it, so it needs no new version.


def require_plain_tensor(tensor: Any, *, allow_sparse: bool = False) -> None:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {type(tensor).__name__} does not keep its elements as a plain tensor does. "
            "Pass the tensor inside it: for a DTensor, x.to_local()."
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("this lazy parameter has no elements yet. Run a forward pass first.")
    if tensor.is_nested:
        raise TypeError("a nested tensor has no one shape. Pass the parts of x.unbind().")
    if tensor.layout != torch.strided and not (allow_sparse and tensor.is_sparse):
        raise TypeError(f"a tensor of layout {tensor.layout} is not dense. Pass x.to_dense().")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"cannot reach a tensor on the device {tensor.device}. Pass a CPU or CUDA tensor."
        )


def _refuse_missing_memory(tensor: Any, itemsize: int) -> None:
    try:
        address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError as error:
        raise TypeError(
            "this tensor has no memory of its own, as inside vmap, grad or a trace. "
            "Make the call outside the transform."
        ) from error
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in steps)
    if tensor.numel() and (not address or (last + 1) * itemsize > available):
        raise ValueError(
            "this tensor's storage has been freed or shrunk, as FSDP does to parameters "
            "between uses. Pass a tensor that holds its elements."
        )
