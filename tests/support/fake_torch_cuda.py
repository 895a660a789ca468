"""Makes a CPU build of torch pass its tensors for CUDA tensors, on the fake runtime.

Every tensor is then "on the GPU", though its `device` still says cpu. An op first waits for its
thread's current stream and for no other, so one that lacks a dependency reads stale values.
"""

import ctypes
import threading
from contextlib import contextmanager, nullcontext
from ctypes import byref, c_void_p
from importlib import import_module

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support import fake_cuda

_DEVICE = torch.device("cpu")


class Event:
    def __init__(self):
        self.handle = c_void_p()
        assert fake_cuda.runtime().cudaEventCreateWithFlags(byref(self.handle), 2) == 0

    def query(self):
        return fake_cuda.runtime().cudaEventQuery(self.handle) == 0


class Stream:
    device = _DEVICE

    def __init__(self, handle=None, device=None):
        self.cuda_stream = handle or fake_cuda.runtime().fake_new_stream(0)

    def record_event(self):
        event = Event()
        assert fake_cuda.runtime().cudaEventRecord(event.handle, c_void_p(self.cuda_stream)) == 0
        return event

    def wait_event(self, event):
        wait = fake_cuda.runtime().cudaStreamWaitEvent
        assert wait(c_void_p(self.cuda_stream), event.handle, ctypes.c_uint(0)) == 0

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        fake_cuda.drain(self.cuda_stream)


class _Thread(threading.local):
    stream = None


_thread, _default = _Thread(), []


def current_stream(device=None):
    return _thread.stream or _default[0]


class _InStreamOrder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise the first op imports it, which takes seconds.

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "empty" not in function.__name__:
            current_stream().synchronize()
        return function(*arguments, **(options or {}))


@contextmanager
def _on_stream(stream):
    before, _thread.stream = _thread.stream, stream
    try:
        with _InStreamOrder():  # This thread may be one of the product's.
            yield
    finally:
        _thread.stream = before


class _Future(torch.futures.Future):
    def __init__(self, devices=None):
        super().__init__()

    def __class_getitem__(cls, item):
        return cls

    def set_result(self, result):
        current_stream().synchronize()
        super().set_result(result)


def _set_device(index):
    assert fake_cuda.runtime().cudaSetDevice(index) == 0, "invalid device ordinal"


class CudaAsCpu(TorchFunctionMode):
    """Within it, `device="cuda"` works."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if str((options or {}).get("device")).startswith("cuda"):
            _set_device(torch.device(options.pop("device")).index or 0)
        return function(*arguments, **(options or {}))


def _keep_memory_until_kernels_end():
    """Unlike CUDA's allocator, the CPU's would reuse freed memory ahead of the stream."""
    view = import_module("kungfu.transport.arrays._torch").GpuTensorView
    order = view.order_own_work
    view.order_own_work = lambda *arguments: order(*arguments) and False


def install():
    """For the rest of this process, which must have the variables of `build_fakes`."""
    fake_cuda.treat_host_as_device()
    _keep_memory_until_kernels_end()
    _default.append(Stream())
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
    torch.Tensor.record_stream = lambda tensor, stream: None
    to_list = torch.Tensor.tolist
    torch.Tensor.tolist = lambda tensor: current_stream().synchronize() or to_list(tensor)
    torch.cuda.Stream = torch.cuda.ExternalStream = Stream
    torch.cuda.current_stream, torch.cuda.stream = current_stream, _on_stream
    torch.cuda.device = lambda device: nullcontext()
    torch.cuda.set_device = _set_device
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.futures.Future = _Future
    _InStreamOrder().__enter__()
