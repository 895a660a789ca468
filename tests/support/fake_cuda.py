"""A fake CUDA runtime, arrays on it, and a fake NCCL. See fake_cuda.c and fake_nccl.c.

A process adopts one runtime for good, so use these in a child process that has the variables
from `build_fakes`.
"""

import copy
import ctypes
import functools
import os
import subprocess
import time
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

POISON = 0xDB  # fills new memory, on the device and pinned
_KINDS = ["loads", "stores", "producers", "kernels", "device_copies"]
_COUNTERS = [
    *("device_synchronizes", "blocking_streams", "pinned_allocations", "pinned_bytes"),
    *("streams", "events", "loads", "stores", "contexts"),
    *("device_copies", "device_allocations", "ruined_captures"),
]
_NCCL_COUNTERS = ["inits", "launches", "aborts", "destroys", "unfinished"]


def has_gpu():
    """Whether this machine has a real one. Quicker than importing torch to ask."""
    return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))


def build(source, library, *options):
    flags = ["-shared", "-fPIC", "-pthread", "-O1", "-fwrapv", "-D_GNU_SOURCE", "-Wall", "-Wextra"]
    command = ["cc", *flags, Path(__file__).with_name(source), *options, "-o", library]
    subprocess.run(command, check=True, timeout=60)
    return library


def build_fakes(directory) -> dict[str, str]:
    """Builds both libraries, and returns the environment variables that select them."""
    directory = Path(directory).resolve()
    # With no soname the runtime is linked by path, so one that torch has loaded cannot stand in.
    cuda = build("fake_cuda.c", directory / "libcudart.so.12")
    nccl = build("fake_nccl.c", directory / "libnccl.so.2", cuda, "-Wl,-soname,libnccl.so.2")
    return {"KUNGFU_CUDA_RUNTIME": str(cuda), "KUNGFU_NCCL": str(nccl)}


@functools.cache
def runtime():
    library = ctypes.CDLL(os.environ["KUNGFU_CUDA_RUNTIME"])
    for name, result, arguments in [
        ("fake_allocate", c_void_p, [c_size_t, c_int]),
        ("fake_new_stream", c_void_p, [c_int]),
        ("fake_capture", None, [c_void_p, c_int]),
        ("fake_allow", None, [c_int, c_int64]),
        ("fake_read", None, [c_void_p, c_void_p, c_size_t]),
        ("fake_fail", None, [c_char_p, c_int, c_int]),
        ("fake_produce", c_void_p, [c_void_p, c_void_p, c_void_p, c_size_t, c_int64]),
        ("fake_is_busy", c_int, [c_void_p]),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def nccl():
    return ctypes.CDLL(os.environ["KUNGFU_NCCL"])


def counters():
    """Totals for this process. `contexts` has a bit for each device that was ever used."""
    return {name: c_int64.in_dll(runtime(), f"fake_{name}").value for name in _COUNTERS}


def allow(kind, count=-1):
    """Lets only `count` more commands of one of `_KINDS` start. -1 lifts the limit."""
    runtime().fake_allow(_KINDS.index(kind), count)


def fail(call, code, *, after=0):
    """Makes `call`, such as "cudaMemcpyAsync", return `code` once, after `after` successes."""
    runtime().fake_fail(call.encode(), after, code)


def corrupt(kind):
    """From now on asynchronous "loads" or "stores" flip one byte."""
    c_int.in_dll(runtime(), f"fake_corrupt_{kind}").value = 1


def treat_host_as_device():
    """From now on all unknown memory counts as device 0's, so CPU tensors can stand in."""
    c_int.in_dll(runtime(), "fake_host_is_device").value = 1


def nccl_counters():
    """Totals for this process. A launch is a group or a lone call; `unfinished` counts kernels."""
    return {name: c_int64.in_dll(nccl(), f"fake_nccl_{name}").value for name in _NCCL_COUNTERS}


def nccl_fail(call, code, after=0):
    """Like `fail`, for a call such as "ncclGroupEnd" or "GroupEnd"."""
    fail("nccl" + call.removeprefix("nccl"), code, after=after)


def nccl_async_error(code):
    """From now on every communicator reports `code`. After 0, new ones work again."""
    c_int.in_dll(nccl(), "fake_nccl_async_error").value = code


def nccl_wrong_sums():
    """From now on the last element of this process's all-reduce results is wrong."""
    c_int.in_dll(nccl(), "fake_nccl_wrong_sums").value = 1


def nccl_hang_init(hang=True):
    """From now on this process never joins a communicator that it starts."""
    c_int.in_dll(nccl(), "fake_nccl_hang_init").value = hang


def drain(stream=None):
    """Waits until the stream, or every stream, is empty."""
    deadline = time.monotonic() + 30
    while runtime().fake_is_busy(stream):
        assert time.monotonic() < deadline, "a fake stream is stuck"
        time.sleep(0.0005)


class FakeDeviceArray:
    """A copy of `array` that is poison until its stream has run, `delay` seconds from now.

    `stream` is "new", 1 (legacy), 2 (per-thread), or None for an array that is ready at once.
    With `pending`, None hides a producer on the legacy stream, as it does in Numba.
    """

    counters = staticmethod(counters)

    def __init__(self, array, *, device=0, stream="new", delay=0.005, pending=False):
        array = np.asarray(array, order="C")
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self.stream = runtime().fake_new_stream(device) if stream == "new" else stream
        self.address, self._queue = 0, None
        if self.nbytes:
            self.address = runtime().fake_allocate(self.nbytes, device)
            producer = self.stream or (1 if pending else None)
            self._queue = runtime().fake_produce(
                producer, self.address, array.ctypes.data, self.nbytes, int(delay * 1e6)
            )

    def __getitem__(self, rows: slice):
        """A view of consecutive rows, on the same stream."""
        start, _, step = rows.indices(self.shape[0])
        assert step == 1
        count, row_bytes = len(range(self.shape[0])[rows]), self.nbytes // max(self.shape[0], 1)
        view = copy.copy(self)
        view.shape, view.nbytes = (count, *self.shape[1:]), count * row_bytes
        view.address = self.address + start * row_bytes if view.nbytes else 0
        return view

    @property
    def __cuda_array_interface__(self):
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "strides": None,
            "stream": self.stream,
        }

    def to_numpy(self):
        """Waits for the array's own stream only, so a copy that is still in flight shows."""
        if self._queue:
            drain(self._queue)
        result = np.empty(self.shape, self.dtype)
        if self.nbytes:
            runtime().fake_read(result.ctypes.data, self.address, self.nbytes)
        return result
