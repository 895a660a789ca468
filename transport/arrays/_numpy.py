"""NumPy arrays, and through them every host array that is not a torch tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kungfu.native import ffi
from kungfu.transport.arrays._dtypes import from_numpy
from kungfu.transport.arrays._view import (
    READ,
    WRITE,
    Access,
    View,
    read_only_error,
    refuse_overlap,
)

# `from_buffer(CHARS, array) - ORIGIN` is the quickest way to an array's address.
from_buffer = ffi.from_buffer
CHARS = ffi.typeof("char *")
ORIGIN = ffi.cast("char *", 0)


class _StagedArrayView(View):
    """A contiguous copy, which `result` writes back."""

    __slots__ = ("target",)
    target: NDArray[Any]

    def placement(self) -> tuple[int, tuple[int, ...] | None]:
        return self.target.ctypes.data, self.target.strides

    def result(self) -> Any:
        np.copyto(self.target, self.memory, casting="equiv")
        return self.original


def view_ndarray(array: NDArray[Any], original: Any, access: Access) -> View:
    """Views `array`, which shares its memory with the `original` that the user passed."""
    if type(array) is not np.ndarray:
        if hasattr(type(array), "mask"):
            raise TypeError(
                "a masked array would lose its mask. Pass x.filled(value), or x.data and x.mask."
            )
        array = np.asarray(array)
    dtype = from_numpy(array.dtype)
    if access is not READ:
        if not array.flags.c_contiguous:
            refuse_overlap(array.shape, array.strides, array.itemsize)
        if not array.flags.writeable:
            raise read_only_error(original)

    # `isnative` overlooks the fields of a structure that are themselves arrays.
    plain = array.dtype.isnative and array.dtype.names is None
    native = array.dtype if plain else array.dtype.newbyteorder("=")
    if array.flags.c_contiguous and native == array.dtype:
        memory = array
    elif access is WRITE:
        memory = np.empty(array.shape, native)
    else:
        memory = array.astype(native, order="C")

    address = from_buffer(CHARS, memory) - ORIGIN
    fields = (dtype, memory.shape, memory.size, memory.nbytes, address, memory, original)
    if memory is array or access is READ:
        return View(*fields)
    staged = _StagedArrayView(*fields)
    staged.target = array
    return staged
