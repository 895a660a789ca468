"""Copies of a call's GPU arrays in pinned host memory. See `include/mirror.h`."""

import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kungfu.native._cuda import CudaError, cuda_error_text, load_runtime
from kungfu.native._direct import address_of
from kungfu.native._library import ffi, lib

_EVERYTHING = 2**64 - 1
# A sleep takes longer than a small copy, so a wait starts by polling.
_POLLING_SECONDS = 100e-6
_LONGEST_SLEEP_SECONDS = 1e-3


class CudaTimeoutError(CudaError, TimeoutError):
    """The GPU did not finish a copy in time."""


class DeviceMemory(NamedTuple):
    """Where a GPU array lies."""

    address: int
    nbytes: int
    # None: ask the runtime.
    device: int | None
    # The producer's stream: 0 or 1 is the legacy one, 2 the per-thread one. None: nothing pending.
    stream: int | None


def _device_array(memory: DeviceMemory | None, rows: int) -> Any:
    if memory is None:
        return ffi.NULL
    if any(number is not None and not 0 <= number < 2**63 for number in memory):
        raise ValueError(f"{memory} holds a number that is negative or too large.")
    if rows < 1 or memory.nbytes % rows:
        raise ValueError(f"A GPU array of {memory.nbytes} bytes does not have {rows} equal rows.")
    device = -1 if memory.device is None else memory.device
    stream = (memory.stream is not None, memory.stream or 0)
    return ffi.new("kf_device_array *", (memory.address, memory.nbytes, rows, device, *stream))


def _checked(result: int) -> int:
    if result < 0:
        raise CudaError(f"A GPU array cannot be copied: {cuda_error_text(result)}")
    return result


class Mirror:
    """Pinned host memory for a call's GPU arrays. It starts loading `source` at once.

    Make it on the thread that queued the arrays' producers. The caller keeps the GPU arrays alive
    until `close`, and the mirror for as long as anything uses its `handle` or addresses. One thread
    at a time may use it.
    """

    def __init__(
        self,
        source: DeviceMemory | None,
        target: DeviceMemory | None,
        *,
        source_rows: int = 1,
        target_rows: int = 1,
    ) -> None:
        arrays = _device_array(source, source_rows), _device_array(target, target_rows)
        load_runtime()
        opened = ffi.new("kf_mirror **")
        _checked(lib.kf_mirror_open(*arrays, opened))
        self.handle: Any = opened[0]
        self._close = weakref.finalize(self, lib.kf_mirror_close, self.handle)
        # At exit, another thread may still be polling the handle.
        self._close.atexit = False
        self.source_address = address_of(lib.kf_mirror_source(self.handle))
        self.target_address = address_of(lib.kf_mirror_target(self.handle))

    def wait_loaded(self, timeout: float) -> None:
        """Returns once all of the source is at `source_address`."""
        self._wait(lambda: lib.kf_mirror_loaded(self._open_handle(), _EVERYTHING), timeout)

    def store_all(self) -> None:
        """Declares all of `target_address` final. Follow it with `wait_settled`."""
        _checked(lib.kf_mirror_store(self._open_handle(), _EVERYTHING))

    def wait_settled(self, timeout: float) -> None:
        """Returns once what was stored is on the device, and no copy is in flight."""
        self._wait(lambda: lib.kf_mirror_settled(self._open_handle()), timeout)

    def close(self) -> None:
        self.handle = ffi.NULL
        self.source_address = self.target_address = 0
        self._close()

    def _open_handle(self) -> Any:
        if not self.handle:
            raise ValueError("The mirror is closed.")
        return self.handle

    def _wait(self, is_done: Callable[[], int], timeout: float) -> None:
        start = time.monotonic()
        while not _checked(is_done()):
            waited = time.monotonic() - start
            if waited >= timeout:
                raise CudaTimeoutError(
                    f"A GPU array was not copied within {timeout:g} s. The copy follows the work "
                    "queued on the array's stream: look for a stuck kernel, or raise the timeout."
                )
            if waited > _POLLING_SECONDS:
                time.sleep(min(waited / 8, _LONGEST_SLEEP_SECONDS))
