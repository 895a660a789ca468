"""The C library and its thin wrappers. Internal: only the other layers use it."""

from kungfu.native._errors import KungFuError
from kungfu.native._library import ffi, lib

__all__ = ["KungFuError", "ffi", "lib"]
