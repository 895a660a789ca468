"""The C library and its thin wrappers. Internal: only the other layers use it."""

from kungfu.native._arena import Arena
from kungfu.native._errors import KungFuError
from kungfu.native._instructions import (
    available_instructions,
    select_instructions,
    selected_instructions,
)
from kungfu.native._library import ffi, lib
from kungfu.native._memory import Mapping, create_shared
from kungfu.native._types import OP_CODES, TYPE_CODES

__all__ = ["CudaTimeoutError", "DeviceMemory", "Mirror", "CudaError", "cuda_error_text", 
    "OP_CODES",
    "TYPE_CODES",
    "Arena",
    "KungFuError",
    "Mapping",
    "available_instructions",
    "create_shared",
    "ffi",
    "lib",
    "select_instructions",
    "selected_instructions",
]
