"""The C library and its thin wrappers. Internal: only the other layers use it."""

from kungfu.native._arena import Arena
from kungfu.native._cuda import CudaError, cuda_error_text, load_runtime
from kungfu.native._cuda_mirror import DeviceMemory, Mirror
from kungfu.native._errors import KungFuError
from kungfu.native._journal import Journal, RecordedCall, journal_text
from kungfu.native._library import ffi, lib
from kungfu.native._reductions import (
    OP_CODES,
    TYPE_CODES,
    available_instructions,
    select_instructions,
    selected_instructions,
)
from kungfu.native._shared_memory import SharedMapping, create_shared
from kungfu.native._shortcut import Shortcut, repeat_call, shortcut_key

__all__ = [
    "OP_CODES",
    "TYPE_CODES",
    "Arena",
    "CudaError",
    "DeviceMemory",
    "Journal",
    "KungFuError",
    "Mirror",
    "RecordedCall",
    "SharedMapping",
    "Shortcut",
    "available_instructions",
    "create_shared",
    "cuda_error_text",
    "ffi",
    "journal_text",
    "lib",
    "load_runtime",
    "repeat_call",
    "select_instructions",
    "selected_instructions",
    "shortcut_key",
]
