"""The blocking all-reduce of a NumPy array whose signature has been seen before.

A small call takes about a microsecond in C, so the usual views, request and task would be most of
its cost. This path makes them only if the call turns out to be slow or to fail.
"""

from typing import Any

from numpy import empty, ndarray

from kungfu.collective import _operations as operations
from kungfu.collective._arrays import read_array, resolve_dtype
from kungfu.collective._operations import Operation, Request
from kungfu.collective._plan import Collective
from kungfu.collective._programs import Program
from kungfu.collective._running._call import Call
from kungfu.collective._running._engine import Engine
from kungfu.collective._running._task import Task, run_blocking
from kungfu.collective._signature import Signature
from kungfu.native import ffi, lib

_SHORTCUTS_KEPT = 1024
_CHARS = ffi.typeof("char *")
_from_buffer, _run = ffi.from_buffer, lib.kf_run


def all_reduce(engine: Engine, x: Any, op: str, out: Any) -> Any:
    """For a plain ndarray `x`, with an `out` that is `x` or None."""
    try:
        program = engine.shortcuts[x.dtype, x.shape, op]
        source = _from_buffer(_CHARS, x, out is x)
    except (KeyError, TypeError, ValueError):  # Not seen before, strided or read-only.
        program = None
    if program is None:
        return _learn(engine, x, op, out)
    if out is None:
        target = _from_buffer(_CHARS, out := empty(x.shape, x.dtype))
    elif program.may_go_direct and x.base is not None:
        return run_blocking(engine, operations.all_reduce(engine.layout, x, op=op, out=out))
    else:
        target = source
    task = None
    try:
        if not _run(engine.native, program.native, source, target):
            return out
        task = _adopt(engine, program, x, op, out)
        return task.wait()
    except BaseException:
        # A signal's handler may have raised before the call had a task.
        if task is not None or lib.kf_parked():
            (task or _adopt(engine, program, x, op, out)).abandon()
        raise


def _signature(x: ndarray[Any, Any], op: str) -> Signature:
    return Signature("all_reduce", Collective.ALL_REDUCE, resolve_dtype(x.dtype), x.shape, op)


def _learn(engine: Engine, x: Any, op: str, out: Any) -> Any:
    compiler = engine.compiler
    result = run_blocking(engine, operations.all_reduce(engine.layout, x, op=op, out=out))
    if x.dtype.isnative and compiler is engine.compiler:
        if len(engine.shortcuts) >= _SHORTCUTS_KEPT:
            engine.shortcuts.clear()
        engine.shortcuts[x.dtype, x.shape, op] = compiler.program(_signature(x, op))
    return result


def _adopt(engine: Engine, program: Program, x: Any, op: str, out: Any) -> Task:
    request = Request(_signature(x, op), read_array(x), read_array(out))

    def operation() -> Operation[Any]:
        yield request
        return out

    task = Task(engine, operation())
    task.adopt(Call(request, program, lib.kf_unpark()))
    return task
