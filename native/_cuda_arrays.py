"""Arrays in GPU memory, and the check that a device's copies work before any is relied on."""

import threading
from typing import Any

from kungfu.native._cuda import CudaError, cuda_error_text, load_runtime
from kungfu.native._library import ffi, lib

# The check takes microseconds, on a stream of its own.
_CHECK_SECONDS = 60.0

_checking = threading.Lock()
_check_results: dict[int, int] = {}


def checked(result: int) -> int:
    """Takes what the C library has returned for a GPU array."""
    if result < 0:
        raise CudaError(f"A GPU array cannot be used: {cuda_error_text(result)}")
    return result


class DeviceMemory:
    """A GPU array, to be used after the work that is now queued on `stream`.

    Make it during the user's call: on another thread, or later, the stream means other work.
    Stream 0 or 1 is the legacy one, and 2 the per-thread one. With no `device`, it asks CUDA.
    """

    __slots__ = ("device", "native")

    def __init__(self, address: int, nbytes: int, device: int | None, stream: int) -> None:
        if not all(0 <= number < 2**63 for number in (address, nbytes, device or 0, stream)):
            raise ValueError(
                "a GPU array's address, size, device or stream is negative or too large"
            )
        # An empty array has no memory, and so perhaps no device.
        self.device = device
        self.native: Any = ffi.NULL
        load_runtime()
        if nbytes:
            array = ffi.new(
                "kf_device_array *", (address, nbytes, -1 if device is None else device)
            )
            self.native = ffi.gc(array, lib.kf_device_array_close)
            checked(lib.kf_device_array_open(array, stream))
            self.device = array.device
            if _check_results.get(array.device) != 0:
                _check_copies(array.device)


def new_stream(device: int) -> int:
    """A stream that nothing else uses, and that is never destroyed."""
    load_runtime()
    checked(lib.kf_device_new_stream(device, stream := ffi.new("uint64_t *")))
    return int(stream[0])


def _check_copies(device: int) -> None:
    with _checking:
        # Wrong numbers are final. Any other failure, such as a lack of memory, may pass.
        if _check_results.get(device) not in (0, -lib.KF_CUDA_WRONG_SUMS):
            _check_results[device] = lib.kf_device_check_copies(device, _CHECK_SECONDS)
        checked(_check_results[device])
