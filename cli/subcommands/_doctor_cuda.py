"""The doctor's own GPU arrays. They need no framework, and share no code with what they check."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kungfu.native import CudaError, cuda_error_text, load_runtime

Array = NDArray[Any]

_TO_DEVICE, _TO_HOST = 1, 2
_LEGACY_STREAM = 1  # that of cudaMemcpy
_ALIGNMENT = 256


@dataclass
class GpuArray:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        place = {"data": (self.address, False), "stream": _LEGACY_STREAM}
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, **place}


class Gpu:
    """The first GPU that this process can see, out of `count`."""

    def __init__(self) -> None:
        self._runtime = ctypes.CDLL(load_runtime())
        self._call("cudaGetDeviceCount", byref(count := c_int()))
        self.count = count.value

    def reserve(self, nbytes: int) -> None:
        """Arrays take turns in this memory, since freeing any would wait for the whole device."""
        self._call("cudaMalloc", byref(start := c_void_p()), c_size_t(nbytes))
        self._start = self._next = start.value or 0
        self._end = self._start + nbytes

    def put(self, array: Array) -> GpuArray:
        array = np.ascontiguousarray(array)
        address = self._next if self._next + array.nbytes <= self._end else self._start
        self._next = address + array.nbytes + -array.nbytes % _ALIGNMENT
        self._copy(address, array.ctypes.data, array.nbytes, _TO_DEVICE)
        return GpuArray(address, array.shape, array.dtype)

    def get(self, array: GpuArray) -> Array:
        result = np.empty(array.shape, array.dtype)
        self._copy(result.ctypes.data, array.address, result.nbytes, _TO_HOST)
        return result

    def synchronize(self) -> None:
        self._call("cudaStreamSynchronize", c_void_p(_LEGACY_STREAM))

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        self._call("cudaMemcpy", c_void_p(target), c_void_p(source), c_size_t(nbytes), direction)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._runtime, name)(*arguments):
            raise CudaError(f"{name} failed: {cuda_error_text(code)}")
