"""Turns any array that a user has into contiguous memory, or says why it cannot."""

from kungfu.transport.arrays._access import new_array as new_array
from kungfu.transport.arrays._access import new_host_array as new_host_array
from kungfu.transport.arrays._access import read_array as read_array
from kungfu.transport.arrays._access import update_array as update_array
from kungfu.transport.arrays._access import write_array as write_array
from kungfu.transport.arrays._dtypes import NUMPY_TYPES as NUMPY_TYPES
from kungfu.transport.arrays._dtypes import DataType as DataType
from kungfu.transport.arrays._dtypes import from_numpy as from_numpy
from kungfu.transport.arrays._dtypes import from_torch as from_torch
from kungfu.transport.arrays._dtypes import resolve_dtype as resolve_dtype
from kungfu.transport.arrays._dtypes import to_numpy as to_numpy
from kungfu.transport.arrays._dtypes import to_torch as to_torch
from kungfu.transport.arrays._fusion import fuse as fuse
from kungfu.transport.arrays._fusion import unfuse as unfuse
from kungfu.transport.arrays._shared import new_arena as new_arena
from kungfu.transport.arrays._shared import shared_array as shared_array
from kungfu.transport.arrays._torch import on_stream as on_stream
from kungfu.transport.arrays._torch import plain_memory as plain_memory
from kungfu.transport.arrays._torch import require_plain_tensor as require_plain_tensor
from kungfu.transport.arrays._view import View as View
