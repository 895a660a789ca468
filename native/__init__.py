"""The C library and its thin wrappers. Internal: only the other layers use it."""

from kungfu.native._arena import Arena as Arena
from kungfu.native._cuda import CudaError as CudaError
from kungfu.native._cuda import cuda_error_text as cuda_error_text
from kungfu.native._cuda import load_runtime as load_runtime
from kungfu.native._cuda_mirror import DeviceMemory as DeviceMemory
from kungfu.native._cuda_mirror import Mirror as Mirror
from kungfu.native._errors import KungFuError as KungFuError
from kungfu.native._journal import Journal as Journal
from kungfu.native._journal import RecordedCall as RecordedCall
from kungfu.native._journal import journal_text as journal_text
from kungfu.native._library import ffi as ffi
from kungfu.native._library import lib as lib
from kungfu.native._reductions import OP_CODES as OP_CODES
from kungfu.native._reductions import TYPE_CODES as TYPE_CODES
from kungfu.native._reductions import available_instructions as available_instructions
from kungfu.native._reductions import select_instructions as select_instructions
from kungfu.native._reductions import selected_instructions as selected_instructions
from kungfu.native._shared_memory import SharedMapping as SharedMapping
from kungfu.native._shared_memory import create_shared as create_shared
from kungfu.native._shortcut import Shortcut as Shortcut
from kungfu.native._shortcut import repeat_call as repeat_call
from kungfu.native._shortcut import shortcut_key as shortcut_key
