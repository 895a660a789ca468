"""GPU arrays other than torch's. Without their framework we cannot restride or allocate them."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from kungfu.native import DeviceMemory
from kungfu.transport.arrays._dtypes import DataType, from_numpy, resolve_dtype
from kungfu.transport.arrays._view import READ, Access, View, read_only_error

LEGACY_STREAM = 1


class _InterfaceView(View):
    __slots__ = ()
    follows_streams = True

    def order_callers_work(self, order: Callable[[int], None]) -> None:
        # Read anew: CuPy names its current stream, and the one of the call may be gone.
        order(_stream_in(self.original.__cuda_array_interface__))


def _stream_in(interface: dict[str, Any]) -> int:
    if (stream := interface.get("stream")) == 0:
        raise ValueError(
            "__cuda_array_interface__ forbids stream 0, which is ambiguous. "
            "Use 1 for the legacy default stream or 2 for the per-thread one."
        )
    # None should mean that nothing is pending, but Numba gives it for its default stream.
    return int(stream or LEGACY_STREAM)


def view_cuda_interface(x: Any, interface: dict[str, Any], access: Access) -> View:
    try:
        shape = tuple(map(int, interface["shape"]))
        address, read_only = interface["data"]
        dtype = _element_type(x, interface)
    except KeyError as error:
        raise TypeError(
            f"the __cuda_array_interface__ of this {type(x).__name__} lacks the entry {error}"
        ) from error
    if interface.get("mask") is not None:
        raise TypeError("a masked GPU array would lose its mask. Pass its data and mask apart.")
    if read_only and access is not READ:
        raise read_only_error(x)
    place = interface.get("strides"), address or 0, None, _stream_in(interface)
    return view_device(x, x, dtype, shape, *place, kind=_InterfaceView)


def view_device(
    original: Any,
    owner: Any,
    dtype: DataType,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    address: int,
    device: int | None,
    stream: int,
    kind: type[View] = View,
) -> View:
    count = math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise ValueError(f"a GPU array of shape {shape} at address {address} cannot exist")
    if count and strides is not None:
        expected = dtype.itemsize
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length > 1 and stride != expected:
                raise ValueError(
                    f"this GPU {type(original).__name__} is not C-contiguous (shape {shape}, "
                    f"strides {strides}). Pass a copy that is, such as cupy.ascontiguousarray(x)."
                )
            expected *= length
    nbytes = count * dtype.itemsize
    memory = DeviceMemory(address, nbytes, device, stream)
    return kind(dtype, shape, count, nbytes, address, owner, original, memory)


def _element_type(x: Any, interface: dict[str, Any]) -> DataType:
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        # The interface has no word for bfloat16 and its kin, but the array itself may.
        with suppress(TypeError):
            own = resolve_dtype(getattr(x, "dtype", None))
            if own.itemsize == dtype.itemsize and not own.name.startswith(("{", "[")):
                return own
        if any(field[0] for field in interface.get("descr") or ()):
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
    if dtype != dtype.newbyteorder("="):
        raise ValueError(f"a GPU array of dtype {dtype} is byte-swapped. Convert it first.")
    return from_numpy(dtype)
