"""Turns any array that a user has into contiguous memory, or says why it cannot."""

from kungfu.collective.arrays._access import (
    new_array,
    new_host_array,
    read_array,
    update_array,
    write_array,
)
from kungfu.collective.arrays._dtypes import (
    DataType,
    from_numpy,
    from_torch,
    resolve_dtype,
    to_numpy,
)
from kungfu.collective.arrays._shared import new_arena, shared_array
from kungfu.collective.arrays._torch import require_plain_tensor
from kungfu.collective.arrays._view import View

__all__ = [
    "DataType",
    "View",
    "from_numpy",
    "from_torch",
    "new_arena",
    "new_array",
    "new_host_array",
    "read_array",
    "require_plain_tensor",
    "resolve_dtype",
    "shared_array",
    "to_numpy",
    "update_array",
    "write_array",
]
