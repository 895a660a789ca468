"""The bytes of NumPy arrays and dense tensors, and their checksums."""

import sys
from collections import defaultdict
from typing import Any
from zlib import crc32

import numpy as np

from kungfu.native import ffi, lib


def bytes_of(x: Any) -> Any:
    """Its elements in C order: a view if they are contiguous, and otherwise a copy."""
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    flat = x.detach().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous at any stride, which view() refuses.
    return flat.as_strided([flat.numel()], [1]).view(sys.modules["torch"].uint8)


def checksum(*arrays: Any, start: int = 0) -> int:
    """The CRC-32 of the arrays' elements, continued from `start`. Checkpoints store it."""
    result, by_device = start, defaultdict(list)
    for x in arrays:
        if isinstance(x, np.ndarray):
            result = crc32(bytes_of(x), result)
        elif x.numel():
            by_device[x.device].append(bytes_of(x))
    # One transfer from each device. Of a copy, since numpy() would forbid resizing the tensor.
    for parts in by_device.values():
        result = crc32(sys.modules["torch"].cat(parts).cpu().numpy(), result)
    return result


def quick_checksum(*tensors: Any) -> int:
    """The CRC32C of the tensors' elements, which is several times quicker for large ones."""
    result = 0
    for x in tensors:
        data = bytes_of(x).cpu()
        result = lib.kf_crc32c_onward(
            result, ffi.NULL, ffi.cast("void *", data.data_ptr()), len(data)
        )
    return result
