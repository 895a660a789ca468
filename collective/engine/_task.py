"""One operation on its way through the engine, whichever form it was called in.

A task ends when its result is collected. One that is interrupted keeps its place in the queue and
finishes on private copies, so that later calls still pair up with the right ones on other ranks.
If it still owes them a request, it sends a refusal, so that they raise rather than wait.

A signal's handler can raise at any line here. A call is therefore stored before it is submitted,
and the C engine is asked whether it was.
"""

import asyncio
import logging
import threading
from functools import lru_cache
from itertools import islice
from time import monotonic
from typing import Any

from kungfu.collective._errors import MismatchError
from kungfu.collective.arguments import check_name, check_timeout
from kungfu.collective.engine._call import Call, prepare_call
from kungfu.collective.engine._engine import CONTINUATION_KEY, NAMED_KEY, Engine, fences
from kungfu.collective.engine._patience import Patience
from kungfu.collective.operations import (
    EngineRequest,
    Operation,
    hash_text,
    mismatch_error,
    refusal,
)
from kungfu.native import KungFuError, ffi, journal_text, lib
from kungfu.native.formatting import printable

# Python runs signal handlers only between waits, and a signal may have gone to another thread.
_WAIT_SECONDS = 0.05
_PENDING, _DONE = lib.KF_PENDING, lib.KF_DONE
_INTERRUPTED = "the call was interrupted"
FORKED = (
    "This process was forked from a rank, and is not one itself. "
    "Make collective calls in the parent, not in DataLoader workers or other children."
)
ON_THE_LOOP = (
    "A control handler runs on the router's thread, so it cannot wait for a call. "
    "Use the *_async form without waiting, or hand the work to another thread."
)


@lru_cache(maxsize=2 * int(lib.KF_MAX_KEYED_CALLS))
def _key_and_text_of(name: str) -> tuple[int, Any]:
    return hash_text(name) | NAMED_KEY, journal_text(name, lib.KF_NAME_BYTES)


class Task:
    _call: Call | None = None
    _newest_call: Call | None = None  # perhaps not yet submitted
    _key: int | None = None
    _name_text: Any = None
    _patience: Patience | None = None
    _waker: asyncio.Event | None = None
    _abandoned_because: str | None = None
    # Whether leaving waits for it, and reports its failure.
    must_finish = False
    # Whether an error that `wait` raises goes to the script, and not to a thread of ours.
    reaches_script = True
    _is_over = _is_collected = _is_dropped = False
    _result: Any = None
    _error: BaseException | None = None

    def __init__(self, engine: Engine, operation: Operation[Any]) -> None:
        if engine.is_forked:
            raise KungFuError(FORKED)
        # Kept, because all ranks must use one strategy for all of a task's requests.
        self._engine, self._compiler, self._operation = engine, engine.compiler, operation
        self.first = first = next(operation)
        self._timeout = check_timeout(first.timeout, engine.timeout)
        self.started = monotonic()
        self._lock = threading.RLock()

    def start(self, *, background: bool) -> None:
        """Without `background`, the caller must go on to `wait` or `abandon`."""
        engine, first = self._engine, self.first
        for fence in tuple(fences):
            fence()
        if engine.unattended:
            _finish_oldest(engine)
        name_key = 0
        if first.name is not None:
            name_key, self._name_text = _key_and_text_of(check_name(first.name))
        try:
            if name_key or not first.is_last:
                self._reserve(name_key or id(self))
            engine.tasks.add(self)
            self._submit(first, name_key, background)
            if background and not first.is_last:
                self._watch()
        except BaseException:
            self.abandon()
            raise

    def wait_for(self, call: Call) -> Any:
        """In place of `start` and `wait`, for a call that someone else has submitted and owns."""
        try:
            self._call = call
            self._engine.tasks.add(self)
            return self.wait()
        finally:
            # Its owner is about to free it, so no other thread may still be looking.
            with self._lock:
                self._call = None
                self._retire()

    def wait(self, timeout: float | None = None) -> Any:
        """`timeout` brings the deadline forward."""
        if timeout is not None:
            limit = monotonic() - self.started + check_timeout(timeout, 0)
            self._timeout = min(self._timeout, limit)
        while not self.drive(min(_WAIT_SECONDS, self._timeout)):
            pass
        return self._outcome()

    def drive(self, seconds: float) -> bool:
        """Waits a little, and returns whether the result is ready. If not, call again or leave
        the rest to `keep_going`."""
        engine = self._engine
        while not self._is_over:
            if engine.is_forked:
                raise KungFuError(FORKED)
            call = self._call
            assert call is not None
            if lib.kf_wait(engine.native, call.native, min(seconds, _WAIT_SECONDS)) == _PENDING:
                if threading.get_ident() == engine.loop_thread:
                    raise KungFuError(ON_THE_LOOP)
                self._be_patient(call)
                return False
            self._proceed(call, background=False)
        return True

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
            if (call := self._call) is None:  # Another thread is submitting it.
                return False
            if lib.kf_call_state(call.native) == _PENDING:
                self._be_patient(call)
                return False
            self._proceed(call, background=True)
        return True

    def keep_going(self) -> None:
        """After an interrupted `wait`, leaves the rest to the background."""
        if not self._is_over and not self._engine.is_forked:
            self._watch()

    def abandon(self, reason: str = _INTERRUPTED) -> None:
        """Gives the arrays back to the caller at once."""
        engine = self._engine
        with self._lock:
            if self._newest_call is not None and lib.kf_call_is_submitted(self._newest_call.native):
                self._call = self._newest_call
            call = self._call
            if engine.is_forked:
                return
            if call is None or self._is_over:
                return self._retire()
            self._abandoned_because = self._abandoned_because or reason
            engine.detach(call.native, self._label())
            call.release_arrays()
            self._operation.close()
            self._watch()

    def drop(self) -> None:
        """Nobody will collect the result. Safe inside a finalizer."""
        if self._call is not None and not self._is_collected:
            self._is_dropped = True
            self._engine.finish_unattended(self)

    def finish_if_ended(self) -> None:
        """Writes what remains to be written to the outputs, and lets go of them."""
        if not self.is_running and self.poll():
            self._engine.unattended.pop(self, None)
            if self._is_dropped and isinstance(self._error, MismatchError):
                logging.getLogger("kungfu").warning(
                    "A call that nobody waited for failed: %s", self._error
                )

    def await_end(self) -> None:
        """As `wait`, but leaves the result or error for the task's owner."""
        try:
            while not self.drive(_WAIT_SECONDS):
                pass
        finally:
            self.keep_going()

    def notice_end(self) -> None:
        """On the loop, when a watched call may have ended."""
        with self._lock:
            call = self._call
            if call is None or lib.kf_call_state(call.native) == _PENDING:
                return
            self._engine.watched.discard(self)
            if self._waker is not None:
                self._waker.set()
            if self._abandoned_because or (self._waker is None and not call.request.is_last):
                self._proceed(call, background=True)

    @property
    def is_running(self) -> bool:
        """Whether other ranks still need something of it."""
        with self._lock:
            call = self._call
            if call is None or self._is_over or self._abandoned_because:
                return False
            return bool(lib.kf_call_state(call.native) == _PENDING or not call.request.is_last)

    @property
    def unagreed_key(self) -> int | None:
        """The key of its call, while some rank has not made that."""
        with self._lock:
            if (call := self._call) is None or lib.kf_call_state(call.native) != _PENDING:
                return None
            return None if lib.kf_call_is_agreed(call.native) else int(call.native.key)

    def _label(self) -> str:
        call, name = self.first.signature.call, self.first.name
        return call if name is None else f'{call} "{printable(name)}"'

    def _reserve(self, key: int) -> None:
        engine = self._engine
        if key in engine.keyed_tasks or len(engine.keyed_tasks) >= lib.KF_MAX_KEYED_CALLS:
            for task in list(engine.unattended):
                task.finish_if_ended()
        if len(engine.keyed_tasks) >= lib.KF_MAX_KEYED_CALLS:
            raise ValueError(
                f"{lib.KF_MAX_KEYED_CALLS} named calls are already in flight, which is the limit. "
                "Wait for some of them, or use grouped_all_reduce."
            )
        self._key = key
        if engine.keyed_tasks.setdefault(key, self) is not self:
            raise ValueError(
                f'the name "{printable(str(self.first.name))}" is still in flight. '
                "Wait for the earlier call, or give this one another name."
            )

    def _submit(self, request: EngineRequest, key: int, background: bool) -> None:
        engine = self._engine
        program = self._compiler.program(request.signature)
        if program.peers and not program.peers <= engine.lanes.needed:
            engine.lanes.need(program.peers)
        self._newest_call = call = prepare_call(request, program, engine.arena)
        if self._name_text is not None:
            call.name = call.native.name = self._name_text
        lib.kf_submit(engine.native, call.native, key, background)
        self._call = call

    def _watch(self) -> None:
        engine, call = self._engine, self._call
        assert call is not None
        engine.watched.add(self)
        if lib.kf_watch(engine.native, call.native) != _PENDING:
            engine.call_on_loop(self.notice_end)

    def _be_patient(self, call: Call) -> float:
        with self._lock:
            if self._patience is None:
                self._patience = Patience(self._engine, self.started)
            return self._patience.check(call, self._label(), self._timeout)

    def _proceed(self, call: Call, *, background: bool) -> None:
        """Takes the operation past a call that has ended."""
        with self._lock:
            if call is not self._call or self._is_over:
                return
            try:
                if call.mirror is not None:
                    call.mirror.close()
                if (request := self._next_request(call)) is None:
                    return self._retire()
                self._submit(request, CONTINUATION_KEY | call.native.order, background)
                if background and (self._abandoned_because or not request.is_last):
                    self._watch()
            except Exception as error:
                self._error = self._error or error
                self.abandon(str(error) or type(error).__name__)
            except BaseException:
                self._error = KungFuError(f"{self._label()} was interrupted, and has no result.")
                self.abandon()
                raise

    def _next_request(self, call: Call) -> EngineRequest | None:
        native, state = call.native, lib.kf_call_state(call.native)
        if self._abandoned_because:
            if state != _DONE or call.request.is_last:
                return None
            rank = self._engine.layout.rank
            return refusal(self.first.signature.call, rank, self._abandoned_because)
        if state == _DONE:
            try:
                return self._operation.send(native.order)
            except StopIteration as stop:
                self._result = stop.value
        elif state == lib.KF_STOPPED:
            self._error = self._engine.error_for(self._label())
        elif state == lib.KF_UNORDERED:
            self._error = ValueError(
                f"{self._label()} was called while another thread is inside an unnamed call, so "
                "ranks could pair the wrong ones. Give each thread's calls a name=, or a group."
            )
        else:
            sides = {native.ranks[side]: ffi.string(native.descriptions[side]) for side in (0, 1)}
            self._error = mismatch_error(self._label(), sides)
        return None

    def _retire(self) -> None:
        engine = self._engine
        if self._error is not None and self.must_finish and not self._is_over:
            engine.unreported.note_failure(self._error, self.started)
        self._is_over = True
        engine.unattended.pop(self, None)
        engine.tasks.discard(self)
        engine.watched.discard(self)
        if self._key is not None and engine.keyed_tasks.get(self._key) is self:
            del engine.keyed_tasks[self._key]

    def _outcome(self) -> Any:
        self._is_collected = True
        if self._error is not None:
            if self.reaches_script:
                self._engine.unreported.note_raised()
            raise self._error
        return self._result


def _finish_oldest(engine: Engine) -> None:
    """Keeps dropped calls from piling up between the loop's looks: two go for each that comes."""
    try:
        oldest = list(islice(engine.unattended, 2))
    except RuntimeError:  # Another thread has changed it.
        return
    for task in oldest:
        if task._is_dropped:
            task.finish_if_ended()


def run_blocking(engine: Engine, operation: Operation[Any]) -> Any:
    return run_task(Task(engine, operation))


def run_task(task: Task) -> Any:
    try:
        task.start(background=False)
        return task.wait()
    except BaseException:
        task.abandon()
        raise
