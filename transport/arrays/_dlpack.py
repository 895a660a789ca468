"""DLPack, read here because `np.from_dlpack` refuses bfloat16, float8 and GPU memory.

The capsule is held but never marked as used, so dropping it runs the producer's deleter.
"""

import ctypes
from typing import Any

import numpy as np

from kungfu.transport.arrays._cuda import LEGACY_STREAM, view_device
from kungfu.transport.arrays._dtypes import from_numpy, to_numpy
from kungfu.transport.arrays._numpy import view_ndarray
from kungfu.transport.arrays._view import READ, Access, View, borrow, read_only_error

_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
_CUDA_DEVICES = (2, 13)  # device and managed memory
_READ_ONLY, _COPIED = 1, 2
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_BYTE_TYPES = {6: "bool"} | {code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Our own prototypes: the attributes of ctypes.pythonapi are shared with every other library.
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view_dlpack(x: Any, access: Access) -> View:
    device_type = int(x.__dlpack_device__()[0])
    if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise TypeError(
            f"cannot reach a {type(x).__name__} on DLPack device type {device_type}. "
            "Pass an array in host or CUDA memory."
        )
    on_gpu = device_type in _CUDA_DEVICES
    # The producer orders its pending work before the stream that we name.
    capsule = _export(x, {"stream": LEGACY_STREAM} if on_gpu else {})
    tensor, writable = _open(x, capsule)
    if access is not READ and not writable:
        raise read_only_error(x)

    dtype = _element_type(tensor)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = None
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim))
    address = tensor.data + tensor.byte_offset
    if on_gpu:
        return view_device(
            x, capsule, from_numpy(dtype), shape, strides, address, tensor.device_id, LEGACY_STREAM
        )
    if 0 in shape:
        return view_ndarray(np.empty(shape, dtype), x, access)
    if not tensor.data:
        raise ValueError(f"this {type(x).__name__} has elements but no memory")
    array = borrow(capsule, address, shape, f"|V{dtype.itemsize}", strides, not writable)
    return view_ndarray(array.view(dtype), x, access)


def _export(x: Any, options: dict[str, int]) -> Any:
    try:
        try:
            return x.__dlpack__(max_version=(1, 1), **options)
        except (TypeError, RuntimeError):  # A producer from before version 1.
            return x.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"this {type(x).__name__} refuses to export its memory: {error}") from error


def _open(x: Any, capsule: Any) -> tuple[_Tensor, bool]:
    """The capsule's tensor, and whether writing to it is known to be allowed and to reach `x`."""
    if _capsule_is(capsule, b"dltensor"):
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    if _capsule_is(capsule, b"dltensor_versioned"):
        managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if managed.major == 1:
            return managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    raise TypeError(f"{type(x).__name__}.__dlpack__ did not give a capsule of DLPack 0 or 1")


def _element_type(tensor: _Tensor) -> np.dtype[Any]:
    code, bits = tensor.code, tensor.bits
    if tensor.lanes == 1:
        if bits == 8 and code in _BYTE_TYPES:
            return to_numpy(_BYTE_TYPES[code])
        # Narrower types are packed, and NumPy's float128 is not IEEE's.
        if code in _FAMILIES and (bits in (8, 16, 32, 64) or (code, bits) == (5, 128)):
            return to_numpy(f"{_FAMILIES[code]}{bits}")
    raise TypeError(
        f"cannot use DLPack type {code} with {bits} bits and {tensor.lanes} lanes. "
        "View the array as uint8."
    )
