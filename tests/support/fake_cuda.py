"""A fake CUDA runtime and arrays on it. See fake_cuda.c.

A process adopts one runtime for good, so use these in a child process whose KUNGFU_CUDA_RUNTIME
is the path that `build_fake_runtime` returned.
"""

import ctypes
import functools
import os
import subprocess
import time
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

POISON = 0xDB  # fills new memory, on the device and pinned
_KINDS = ["loads", "stores", "producers"]
_COUNTERS = [
    *("device_synchronizes", "blocking_streams", "pinned_allocations", "pinned_bytes"),
    *("streams", "events", "loads", "stores", "contexts"),
]


def has_gpu():
    """Whether this machine has a real one. Quicker than importing torch to ask."""
    return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))


def build_fake_runtime(directory) -> Path:
    library = Path(directory) / "libcudart.so.12"
    source = Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True, timeout=60)
    return library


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


def counters():
    """Totals for this process. `contexts` has a bit for each device that was ever used."""
    return {name: c_int64.in_dll(runtime(), f"fake_{name}").value for name in _COUNTERS}


def allow(kind, count=-1):
    """Lets only `count` more "loads", "stores" or "producers" run. -1 lifts the limit."""
    runtime().fake_allow(_KINDS.index(kind), count)


def fail(call, code, *, after=0):
    """Makes `call`, such as "cudaMemcpyAsync", return `code` once, after `after` successes."""
    runtime().fake_fail(call.encode(), after, code)


def drain(stream=None):
    """Waits until the stream, or every stream, is empty."""
    deadline = time.monotonic() + 30
    while runtime().fake_is_busy(stream):
        assert time.monotonic() < deadline, "a fake stream is stuck"
        time.sleep(0.0005)


class FakeDeviceArray:
    """A copy of `array` that is poison until its stream has run, `delay` seconds from now.

    `stream` is "new", 1 (legacy), 2 (per-thread), or None for an array that is ready at once.
    """

    counters = staticmethod(counters)

    def __init__(self, array, *, device=0, stream="new", delay=0.005):
        array = np.asarray(array, order="C")
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self.stream = runtime().fake_new_stream(device) if stream == "new" else stream
        self.address, self._queue = 0, None
        if self.nbytes:
            self.address = runtime().fake_allocate(self.nbytes, device)
            self._queue = runtime().fake_produce(
                self.stream, self.address, array.ctypes.data, self.nbytes, int(delay * 1e6)
            )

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
