"""Turns any array a user has into contiguous memory, or says why it cannot. Never a misread."""

from kungfu.collective._arrays._access import (
    new_array,
    new_host_array,
    read_array,
    update_array,
    write_array,
)
from kungfu.collective._arrays._dtypes import DataType, describe, resolve_dtype
from kungfu.collective._arrays._shared import shared_array
from kungfu.collective._arrays._torch import refuse_exotic
from kungfu.collective._arrays._view import View

__all__ = [
    "DataType",
    "View",
    "describe",
    "new_array",
    "new_host_array",
    "read_array",
    "refuse_exotic",
    "resolve_dtype",
    "shared_array",
    "update_array",
    "write_array",
]
