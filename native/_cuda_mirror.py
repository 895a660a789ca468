"""Copies of GPU arrays in pinned host memory, made outside the engine. See `include/mirror.h`."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from kungfu.native._cuda import CudaError
from kungfu.native._cuda_arrays import DeviceMemory, checked
from kungfu.native._direct import address_of
from kungfu.native._library import ffi, lib

_EVERYTHING = 2**64 - 1
# A sleep takes longer than a small copy, so a wait starts by polling.
_POLLING_SECONDS = 100e-6
_LONGEST_SLEEP_SECONDS = 1e-3


class CudaTimeoutError(CudaError, TimeoutError):
    """The GPU did not finish a copy in time."""


class Mirror:
    """Pinned host memory for GPU arrays. It starts loading `source` at once.

    The caller keeps the GPU arrays alive until `close`, and the mirror for as long as anything uses
    its `handle` or addresses. One thread at a time may use it.
    """

    def __init__(
        self, source: DeviceMemory | None, target: DeviceMemory | None, *, rows: int = 1
    ) -> None:
        self._arrays = [memory.native if memory else ffi.NULL for memory in (source, target)]
        arrays = ffi.new("kf_mirror_arrays *", (*self._arrays, rows, rows, True))
        checked(lib.kf_mirror_open(arrays, opened := ffi.new("kf_mirror **")))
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
        checked(lib.kf_mirror_store(self._open_handle(), _EVERYTHING))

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
        while not checked(is_done()):
            waited = time.monotonic() - start
            if waited >= timeout:
                raise CudaTimeoutError(
                    f"A GPU array was not copied within {timeout:g} s. The copy follows the work "
                    "queued on the array's stream: look for a stuck kernel, or raise the timeout."
                )
            if waited > _POLLING_SECONDS:
                time.sleep(min(waited / 8, _LONGEST_SLEEP_SECONDS))
