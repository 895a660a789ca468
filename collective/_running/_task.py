"""One operation on its way through the engine, whichever form it was called in.

A task ends when its result is collected. One that is interrupted keeps its place in the queue and
finishes on private copies, so that later calls still pair up with the right ones on other ranks.
"""

import asyncio
import threading
from functools import lru_cache
from time import monotonic
from typing import Any

from kungfu.collective._arguments import check_name, check_timeout
from kungfu.collective._membership import Cause
from kungfu.collective._operations import Operation, Request, refusal
from kungfu.collective._running._call import Call, prepare_call
from kungfu.collective._running._engine import CONTINUATION_KEY, NAMED_KEY, Engine
from kungfu.collective._running._patience import Patience
from kungfu.collective._signature import hash_text, mismatch_error
from kungfu.native import KungFuError, ffi, lib

# Python runs signal handlers only between waits, and a signal may have gone to another thread.
_WAIT_SECONDS = 0.05
_PENDING, _DONE = lib.KF_PENDING, lib.KF_DONE
FORKED = (
    "This process was forked from a rank, and is not one itself. "
    "Make collective calls in the parent, not in DataLoader workers or other children."
)


@lru_cache(maxsize=2 * int(lib.KF_MAX_KEYED_CALLS))
def _key_of(name: str) -> int:
    return hash_text(name) | NAMED_KEY


class Task:
    _call: Call | None = None
    _key: int | None = None
    _patience: Patience | None = None
    _waker: asyncio.Event | None = None
    _is_abandoned = _is_over = False
    _result: Any = None
    _error: BaseException | None = None

    def __init__(self, engine: Engine, operation: Operation[Any]) -> None:
        if engine.is_forked:
            raise KungFuError(FORKED)
        self._engine, self._operation = engine, operation
        self._first = first = next(operation)
        self._timeout = check_timeout(first.timeout, engine.timeout)
        self._started = monotonic()
        self._lock = threading.RLock()

    def start(self, *, background: bool) -> None:
        """Without `background`, the caller must go on to `wait` or `abandon`."""
        engine, first = self._engine, self._first
        if engine.dropped:
            _sweep(engine)
        name_key = 0 if first.name is None else _key_of(check_name(first.name))
        if name_key or not first.is_last:
            self._reserve(name_key or id(self))
        engine.tasks.add(self)
        try:
            self._submit(first, name_key, background)
        except Exception:
            self._retire()
            raise
        if background and not first.is_last:
            self._watch()

    def adopt(self, call: Call) -> None:
        """Takes over a call that is already in the engine, in place of `start`."""
        self._call = call
        self._engine.tasks.add(self)

    def wait(self, timeout: float | None = None) -> Any:
        engine = self._engine
        if timeout is not None:
            self._timeout = min(
                self._timeout, monotonic() - self._started + check_timeout(timeout, 0)
            )
        seconds = min(_WAIT_SECONDS, self._timeout)
        while not self._is_over:
            if engine.is_forked:
                raise KungFuError(FORKED)
            call = self._call
            assert call is not None
            if lib.kf_wait(engine.native, call.native, seconds) == _PENDING:
                seconds = min(_WAIT_SECONDS, self._be_patient(call))
            else:
                self._proceed(call, background=False)
        return self._outcome()

    async def wait_on_loop(self) -> Any:
        self._waker = waker = asyncio.Event()
        while not self.poll():
            waker.clear()
            self._watch()
            assert self._call is not None
            timer = self._engine.loop.call_later(self._be_patient(self._call), waker.set)
            try:
                await waker.wait()
            finally:
                timer.cancel()
        return self._outcome()

    def poll(self) -> bool:
        """Whether the result is ready. Never blocks."""
        if self._engine.is_forked and not self._is_over:
            raise KungFuError(FORKED)
        while not self._is_over:
            call = self._call
            assert call is not None
            if lib.kf_call_state(call.native) == _PENDING:
                self._be_patient(call)
                return False
            self._proceed(call, background=True)
        return True

    def keep_going(self) -> None:
        """After an interrupted `wait`, leaves the rest to the background."""
        if not self._is_over and not self._engine.is_forked:
            self._watch()

    def abandon(self) -> None:
        """Gives the arrays back to the caller at once."""
        engine = self._engine
        with self._lock:
            call = self._call
            if self._is_over or engine.is_forked:
                return
            if call is None:
                return self._retire()
            self._is_abandoned = True
            if not lib.kf_detach(engine.native, call.native):
                text = f"was interrupted in {self._label()}, whose arrays cannot be set aside."
                engine.give_up(Cause("failed", engine.layout.rank, text=text))
                while lib.kf_wait(engine.native, call.native, _WAIT_SECONDS) == _PENDING:
                    pass
            call.release_arrays()
            self._operation.close()
            self._watch()

    def drop(self) -> None:
        """Nobody will collect the result. Safe inside a finalizer."""
        if not self._is_over:
            self._engine.dropped.append(self)

    def notice_end(self) -> None:
        """On the loop, when a watched call may have ended."""
        call = self._call
        if call is None or lib.kf_call_state(call.native) == _PENDING:
            return
        with self._lock:
            if call is not self._call:
                return
            self._engine.watched.discard(self)
            if self._is_abandoned or (self._waker is None and not call.request.is_last):
                self._proceed(call, background=True)
            elif self._waker is not None:
                self._waker.set()

    @property
    def is_running(self) -> bool:
        """Whether other ranks still need something of it."""
        call = self._call
        if call is None or self._is_over or self._is_abandoned:
            return False
        return bool(lib.kf_call_state(call.native) == _PENDING or not call.request.is_last)

    def _label(self) -> str:
        call, name = self._first.signature.call, self._first.name
        return call if name is None else f'{call} "{name}"'

    def _reserve(self, key: int) -> None:
        engine = self._engine
        if key in engine.keyed_tasks or len(engine.keyed_tasks) >= lib.KF_MAX_KEYED_CALLS:
            _sweep(engine, len(engine.dropped))
        if len(engine.keyed_tasks) >= lib.KF_MAX_KEYED_CALLS:
            raise ValueError(
                f"{lib.KF_MAX_KEYED_CALLS} named calls are already in flight, which is the limit. "
                "Wait for some of them, or use grouped_all_reduce."
            )
        if engine.keyed_tasks.setdefault(key, self) is not self:
            raise ValueError(
                f'the name "{self._first.name}" is still in flight. '
                "Wait for the earlier call, or give this one another name."
            )
        self._key = key

    def _submit(self, request: Request, key: int, background: bool) -> None:
        engine = self._engine
        program = engine.compiler.program(request.signature)
        if program.peers and not program.peers <= engine.lanes.needed:
            engine.lanes.need(program.peers)
        call = prepare_call(request, program, engine.arena)
        call.native.key = key
        self._call = call
        lib.kf_submit(engine.native, call.native, background)

    def _watch(self) -> None:
        engine, call = self._engine, self._call
        assert call is not None
        engine.watched.add(self)
        if lib.kf_watch(engine.native, call.native) != _PENDING:
            engine.call_on_loop(self.notice_end)

    def _be_patient(self, call: Call) -> float:
        with self._lock:
            if self._patience is None:
                self._patience = Patience(self._engine, self._started)
            return self._patience.check(call, self._label(), self._timeout)

    def _proceed(self, call: Call, *, background: bool) -> None:
        """Takes the operation past a call that has ended."""
        with self._lock:
            if call is not self._call or self._is_over:
                return
            if call.mirror is not None:
                call.mirror.close()
            try:
                request = self._next_request(call)
                key = CONTINUATION_KEY | call.native.order
                try:
                    self._submit(request, key, background)
                except Exception as error:
                    # The other ranks are waiting for this request.
                    self._submit(self._refusal(str(error)), key, background)
                    self._error = error
            except StopIteration as stop:
                self._result = stop.value
                self._retire()
            except Exception as error:
                self._error = self._error or error
                self._retire()
            else:
                if background and (self._is_abandoned or not request.is_last):
                    self._watch()

    def _next_request(self, call: Call) -> Request:
        state = lib.kf_call_state(call.native)
        if self._is_abandoned:
            if state != _DONE or call.request.is_last:
                raise StopIteration
            return self._refusal("the call was interrupted")
        if state == _DONE:
            return next(self._operation)
        if state == lib.KF_STOPPED:
            raise self._engine.error_for(self._label())
        native = call.native
        sides = {native.ranks[side]: ffi.string(native.descriptions[side]) for side in (0, 1)}
        return self._operation.throw(mismatch_error(self._label(), sides))

    def _refusal(self, reason: str) -> Request:
        return refusal(self._first.signature.call, self._engine.layout.rank, reason)

    def _retire(self) -> None:
        engine = self._engine
        self._is_over = True
        engine.tasks.discard(self)
        engine.watched.discard(self)
        if self._key is not None:
            engine.keyed_tasks.pop(self._key, None)

    def _outcome(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._result


def _sweep(engine: Engine, most: int = 2) -> None:
    """Retires dropped tasks that have ended. Each new task looks at more than it can add."""
    for _ in range(most):
        try:
            task = engine.dropped.popleft()
        except IndexError:
            return
        if task.is_running or not task.poll():
            engine.dropped.append(task)


def run_blocking(engine: Engine, operation: Operation[Any]) -> Any:
    task = Task(engine, operation)
    try:
        task.start(background=False)
        return task.wait()
    except BaseException:
        task.abandon()
        raise
