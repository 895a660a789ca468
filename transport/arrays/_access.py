"""Makes views of a call's inputs and outputs. Plain NumPy arrays are handled inline, for speed."""

from typing import Any

import numpy as np
from numpy import ndarray

from kungfu.transport.arrays._dtypes import NUMPY_TYPES, DataType, to_numpy, to_torch
from kungfu.transport.arrays._numpy import CHARS, ORIGIN, from_buffer, view_ndarray
from kungfu.transport.arrays._protocols import view_other
from kungfu.transport.arrays._torch import (
    TENSOR_CLASSES,
    GpuTensorView,
    new_tensor,
    on_stream,
    view_tensor,
)
from kungfu.transport.arrays._view import READ, UPDATE, WRITE, Access, View


def read_array(x: Any) -> View:
    """An input. It is copied only if it is strided or byte-swapped."""
    if type(x) is ndarray:
        try:
            address = from_buffer(CHARS, x) - ORIGIN
            return View(NUMPY_TYPES[x.dtype], x.shape, x.size, x.nbytes, address, x, x)
        except (KeyError, ValueError):  # An unusual dtype, or not contiguous.
            pass
    elif type(x) in TENSOR_CLASSES:
        return view_tensor(x, READ)
    return view_other(x, READ)


def update_array(x: Any, access: Access = UPDATE) -> View:
    """An array that is both input and output."""
    if type(x) is ndarray:
        try:
            address = from_buffer(CHARS, x, True) - ORIGIN
            return View(NUMPY_TYPES[x.dtype], x.shape, x.size, x.nbytes, address, x, x)
        except (KeyError, ValueError):  # As above, or read-only.
            pass
    elif type(x) in TENSOR_CLASSES:
        return view_tensor(x, access)
    return view_other(x, access)


def write_array(
    out: Any, dtype: DataType | None = None, shape: tuple[int, ...] | None = None
) -> View:
    """An output, all of which the call must write. None accepts any dtype, or any shape.

    `out` may be what an earlier call of this function has returned.
    """
    view = out if isinstance(out, View) else update_array(out, WRITE)
    wrong_type = dtype is not None and view.dtype != dtype
    if wrong_type or (shape is not None and view.shape != shape):
        wanted = (dtype or view.dtype).describe(view.shape if shape is None else shape)
        raise (TypeError if wrong_type else ValueError)(
            f"out is {view}, but the result is {wanted}. "
            "Pass an out of that dtype and shape, or none to get a new array."
        )
    return view


def new_array(like: View, shape: tuple[int, ...]) -> View:
    """An uninitialised output: a tensor on the same device for a tensor, else a NumPy array."""
    if isinstance(like, GpuTensorView):
        with on_stream(like.stream):  # This may be another thread than the call's.
            return new_tensor(shape, like.flat.dtype, like.flat.device)
    if like.is_tensor:
        return new_tensor(shape, like.original.dtype, like.original.device)
    if like.device is not None:
        raise TypeError(
            f"cannot allocate a result like this GPU {type(like.original).__name__}. "
            "Pass out=, which may be the input itself where the shapes agree."
        )
    return read_array(np.empty(shape, like.memory.dtype))


def new_host_array(dtype: DataType, shape: tuple[int, ...], *, prefer_tensor: bool) -> View:
    """An uninitialised output in host memory. It is a tensor only if torch is already imported."""
    if prefer_tensor and (torch_dtype := to_torch(dtype)) is not None:
        return new_tensor(shape, torch_dtype, "cpu")
    element = to_numpy(dtype)
    if element.hasobject or element.itemsize != dtype.itemsize:
        raise TypeError(f"there is no dtype {dtype.name} of {dtype.itemsize} plain bytes")
    array = np.empty(shape, element)
    return view_ndarray(array, array, WRITE)
