"""Runs operations on the C engine: submitting, waiting, deadlines and failure."""

from kungfu.collective.engine._engine import Engine as Engine
from kungfu.collective.engine._engine import add_pre_call_hook as add_pre_call_hook
from kungfu.collective.engine._engine import gpu_engines as gpu_engines
from kungfu.collective.engine._gpu_waits import await_gpu_calls as await_gpu_calls
from kungfu.collective.engine._gpu_waits import finish_gpu_calls as finish_gpu_calls
from kungfu.collective.engine._nccl import NcclCalls as NcclCalls
from kungfu.collective.engine._nccl import NcclUse as NcclUse
from kungfu.collective.engine._shortcut import SHORTCUT_OPERATIONS as SHORTCUT_OPERATIONS
from kungfu.collective.engine._shortcut import run_and_cache as run_and_cache
from kungfu.collective.engine._task import FORKED as FORKED
from kungfu.collective.engine._task import ON_THE_LOOP as ON_THE_LOOP
from kungfu.collective.engine._task import Task as Task
