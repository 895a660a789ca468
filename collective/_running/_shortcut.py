"""Blocking calls on plain NumPy arrays, with arguments that have been seen before.

A small call takes under a microsecond in C, so the usual views, request and task would be most of
its cost. This path makes them only if the call turns out to be slow or to fail.
"""

from collections.abc import Callable
from typing import Any

from numpy import empty, ndarray

from kungfu.collective import _operations as operations
from kungfu.collective._operations import Operation, Request
from kungfu.collective._programs import Program
from kungfu.collective._running._call import Call
from kungfu.collective._running._engine import Engine
from kungfu.collective._running._task import Task, run_blocking, run_task
from kungfu.collective._signature import Signature
from kungfu.native import ffi, lib

# These fill `out` and return it, on every rank.
HAVE_SHORTCUTS = {
    operations.all_reduce,
    operations.broadcast,
    operations.all_gather,
    operations.reduce_scatter,
    operations.all_to_all,
}
_SHORTCUTS_KEPT = 2048
_CHARS, _ORIGIN = ffi.typeof("char *"), ffi.cast("char *", 0)
_from_buffer, _run, _DECLINED = ffi.from_buffer, lib.kf_run, lib.KF_DECLINED


class Shortcut:
    __slots__ = ("may_go_direct", "may_run_in_place", "native", "program", "shape", "signature")

    def __init__(self, signature: Signature, program: Program, shape: tuple[int, ...]) -> None:
        self.signature, self.program, self.shape = signature, program, shape
        self.native, self.may_go_direct = program.native, program.may_go_direct
        self.may_run_in_place = bool(program.native.may_run_in_place)


def run_quickly(
    engine: Engine,
    operation: Callable[..., Operation[Any]],
    x: Any,
    out: Any,
    option: str | None,
    value: Any,
) -> Any:
    """`operation(x, out=out, option=value)`, where `x` is exactly an ndarray."""
    try:
        shortcut = engine.shortcuts[operation, x.dtype, x.shape, option, value]
        if out is x:
            result, fits = x, shortcut.may_run_in_place
            source = target = _from_buffer(_CHARS, x, True)
        else:
            result = empty(shortcut.shape, x.dtype) if out is None else out
            fits = type(result) is ndarray
            fits = fits and result.shape == shortcut.shape and result.dtype == x.dtype
            source, target = _from_buffer(_CHARS, x), _from_buffer(_CHARS, result, True)
    except (KeyError, TypeError, ValueError, BufferError):  # New, strided or read-only.
        fits = False
    if fits:
        try:
            if shortcut.may_go_direct and x.base is not None:
                state = _run_where_they_lie(engine, shortcut, source, target, x.nbytes)
            else:
                state = _run(engine.native, shortcut.native, source, target)
            if not state:
                return result
            if state != _DECLINED:
                _wait_for_parked(engine, shortcut, target)
                return result
        except BaseException:
            _release_parked(engine, shortcut, target)
            raise
    return _learn(engine, operation, x, out, option, value)


def barrier(engine: Engine) -> None:
    if (shortcut := engine.shortcuts.get(())) is None:
        task = Task(engine, operations.barrier(engine.layout))
        run_task(task)
        signature = task.first.signature
        engine.shortcuts[()] = Shortcut(signature, engine.compiler.program(signature), ())
        return
    try:
        state = _run(engine.native, shortcut.native, ffi.NULL, ffi.NULL)
        if state == _DECLINED:
            run_blocking(engine, operations.barrier(engine.layout))
        elif state:
            _wait_for_parked(engine, shortcut, ffi.NULL)
    except BaseException:
        _release_parked(engine, shortcut, ffi.NULL)
        raise


def _run_where_they_lie(
    engine: Engine, shortcut: Shortcut, source: Any, target: Any, nbytes: int
) -> int:
    reads = writes = -1
    if (arena := engine.arena) is not None:
        reads = writes = arena.locate(source - _ORIGIN, nbytes)
        if target is not source:
            writes = arena.locate(target - _ORIGIN, nbytes)
    return int(lib.kf_run_shared(engine.native, shortcut.native, source, target, reads, writes))


def _learn(
    engine: Engine,
    operation: Callable[..., Operation[Any]],
    x: Any,
    out: Any,
    option: str | None,
    value: Any,
) -> Any:
    compiler = engine.compiler
    options = {} if option is None else {option: value}
    task = Task(engine, operation(engine.layout, x, out=out, **options))
    result = run_task(task)
    signature, _, target, *_, is_last = task.first
    if is_last and target is not None and x.dtype.isnative and compiler is engine.compiler:
        if len(engine.shortcuts) >= _SHORTCUTS_KEPT:
            engine.shortcuts.clear()
        shortcut = Shortcut(signature, compiler.program(signature), target.shape)
        engine.shortcuts[operation, x.dtype, x.shape, option, value] = shortcut
    return result


def _wait_for_parked(engine: Engine, shortcut: Shortcut, target: Any) -> None:
    request = Request(shortcut.signature)

    def operation() -> Operation[None]:
        yield request

    native = lib.kf_parked(shortcut.native, target)
    Task(engine, operation()).wait_for(Call(request, shortcut.program, native))
    lib.kf_unpark(engine.native, native)


def _release_parked(engine: Engine, shortcut: Shortcut, target: Any) -> None:
    if (native := lib.kf_parked(shortcut.native, target)) and not engine.is_forked:
        if lib.kf_call_state(native) == lib.KF_PENDING:
            engine.programs_in_use.add(shortcut.program)
            engine.detach(native, shortcut.signature.call)
        lib.kf_unpark(engine.native, native)
