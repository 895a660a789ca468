"""Shortcuts: how `repeat_call` makes a blocking call on NumPy arrays a second time.

A small call takes about a microsecond in C, so the usual views, request and task would be most of
its cost. A shortcut makes them only if the call turns out to be slow or to fail.
"""

from collections.abc import Hashable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from kungfu.collective import operations
from kungfu.collective.engine._call import NativeCall
from kungfu.collective.engine._engine import Engine, pre_call_hooks
from kungfu.collective.engine._task import Task
from kungfu.collective.operations import EngineRequest, Operation
from kungfu.collective.programs import Program
from kungfu.native import Shortcut, address_of, ffi, lib, shortcut_key

# Only those that have the engine fill `out`, and return it, which is all that a shortcut can do.
SHORTCUT_OPERATIONS = {
    operations.all_reduce,
    operations.broadcast,
    operations.all_gather,
    operations.reduce_scatter,
    operations.all_to_all,
    operations.scan,
}
_SHORTCUTS_KEPT = 2048


def run_and_cache(
    engine: Engine, operation: Operation[Any], tag: Hashable, x: Any, out: Any
) -> Any:
    """Runs a blocking call, and keeps a shortcut for the next one like it.

    `x` is exactly an ndarray, and `tag` stands for the operation and its other arguments.
    """
    compiler = engine.compiler
    task = Task(engine, operation)
    result = task.run()
    dtypes = x.dtype, getattr(out, "dtype", x.dtype)
    key = shortcut_key(tag, x, out)
    is_plain = _is_constant(tag) and all(dtype.isnative for dtype in dtypes)
    # Rank 0 of an exclusive scan has an input, but writes its result itself.
    is_all_in_c = task.first.is_last and (task.first.target or not task.first.source)
    if key is None or not is_all_in_c or not is_plain or pre_call_hooks:
        return result
    request = EngineRequest(task.first.signature)
    program, arena = compiler.program(request.signature), engine.arena
    if len(engine.shortcuts) >= _SHORTCUTS_KEPT:
        engine.shortcuts.clear()
    engine.shortcuts[key] = Shortcut(
        address_of(engine.native),
        address_of(program.native),
        partial(np.empty, np.shape(result), x.dtype),
        arena.locate if program.may_go_direct and arena is not None else None,
        partial(_wait, engine, request, program),
        program,
        dtypes,
    )
    if compiler is not engine.compiler:
        engine.shortcuts.clear()
    return result


def _is_constant(tag: object) -> bool:
    """Whether `tag` can be a key. A root given as a tensor, say, can change and hash the same."""
    if isinstance(tag, tuple):
        return all(map(_is_constant, tag))
    return tag is None or isinstance(tag, str | int | np.integer | FunctionType)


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
