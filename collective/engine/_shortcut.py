"""Shortcuts: how `repeat_call` makes a blocking call on NumPy arrays a second time.

A small call takes about a microsecond in C, so the usual views, request and task would be most of
its cost. A shortcut makes them only if the call turns out to be slow or to fail.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kungfu.collective import operations
from kungfu.collective.engine._call import NativeCall
from kungfu.collective.engine._engine import Engine, pre_call_hooks
from kungfu.collective.engine._task import Task
from kungfu.collective.operations import EngineRequest, Operation
from kungfu.collective.programs import Program
from kungfu.native import Shortcut, address_of, ffi, lib, set_array_type, shortcut_key

# Only those that have the engine fill `out`, and return it or None. A shortcut can do no more.
SHORTCUT_OPERATIONS = {
    operations.all_reduce,
    operations.reduce,
    operations.broadcast,
    operations.gather,
    operations.all_gather,
    operations.reduce_scatter,
    operations.all_to_all,
    operations.scan,
}
_NEEDING_A_TASK = "name", "timeout", "splits", "compression"
_SHORTCUTS_KEPT = 2048


set_array_type(np.ndarray)


def run_and_cache(
    engine: Engine, operation: Callable[..., Operation[Any]], /, *args: Any, **options: Any
) -> Any:
    """Runs a blocking call, and keeps a shortcut for the next one like it, if it can have one."""
    compiler = engine.compiler
    task = Task(engine, operation(engine.layout, *args, **options))
    result = task.run()
    if (key := shortcut_key(operation, *args, **options)) is None or pre_call_hooks:
        return result
    x, out = args[0], options.get("out")
    dtypes = x.dtype, getattr(out, "dtype", x.dtype)
    # Rank 0 of an exclusive scan has an input, but writes its result itself.
    is_all_in_c = task.first.is_last and (task.first.target or result is None)
    is_plain = all(options.get(name) is None for name in _NEEDING_A_TASK)
    if not is_all_in_c or not is_plain or not all(dtype.isnative for dtype in dtypes):
        return result
    request = EngineRequest(task.first.signature)
    program, arena = compiler.program(request.signature), engine.arena
    if len(engine.shortcuts) >= _SHORTCUTS_KEPT:
        engine.shortcuts.clear()
    engine.shortcuts[key[0]] = Shortcut(
        key,
        address_of(engine.native),
        address_of(program.native),
        None if result is None else partial(np.empty, np.shape(result), x.dtype),
        arena.locate if program.may_go_direct and arena is not None else None,
        partial(_wait, engine, request, program),
        program,
        dtypes,
    )
    if compiler is not engine.compiler:
        engine.shortcuts.clear()
    return result


def _wait(engine: Engine, request: EngineRequest, program: Program, address: int) -> None:
    """Takes over from C the wait for a call that is slow or has failed."""

    def operation() -> Operation[None]:
        yield request

    native = ffi.cast("kf_call *", address)
    try:
        Task(engine, operation()).wait_for(NativeCall(request, program, native))
    except BaseException:
        # The C side would do this too, but could not tell other ranks if it failed.
        if not engine.is_forked and lib.kf_call_state(native) == lib.KF_PENDING:
            engine.detach(native, request.signature.call)
        raise
