"""The C library and its thin wrappers. Internal: only the other layers use it."""

from kungfu.native._arena import Arena
from kungfu.native._errors import KungFuError
from kungfu.native._library import ffi, lib
from kungfu.native._memory import Mapping, create_shared

__all__ = ["Arena", "KungFuError", "Mapping", "create_shared", "ffi", "lib"]
