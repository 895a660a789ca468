"""One operation on its way through the engine, whichever form it was called in.

A task ends when its result is collected. One that is interrupted keeps its place in the queue and
finishes on private copies, so that later calls still pair up with the right ones on other ranks.
If it still owes them a request, it sends a `refusal`, so that they raise rather than wait.

A signal's handler can raise at any line here. A call is therefore stored before it is submitted,
and the C engine is asked whether it was.
"""

import asyncio
import logging
import threading
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic
from typing import Any

from kungfu.collective import operations
from kungfu.collective._errors import MismatchError
from kungfu.collective.arguments import check_name
from kungfu.collective.engine._call import NativeCall, prepare_call
from kungfu.collective.engine._engine import CONTINUATION_KEY, NAMED_KEY, Engine, pre_call_hooks
from kungfu.collective.engine._missing_ranks import MissingRankFinder
from kungfu.collective.engine._nccl import Launch
from kungfu.collective.handle import Handle
from kungfu.collective.operations import EngineRequest, Operation
from kungfu.native import CudaError, KungFuError, ffi, journal_text, lib
from kungfu.native.formatting import printable
from kungfu.transport.arguments import check_timeout
from kungfu.transport.timers import Deadline, StallTimer

# Python runs signal handlers only between waits, and a signal may have gone to another thread.
_WAIT_SECONDS = 0.05
_PENDING, _DONE = lib.KF_PENDING, lib.KF_DONE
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
    return operations.hash_text(name) | NAMED_KEY, journal_text(name, lib.KF_NAME_BYTES)


class Task:
    """One collective. Make it on the caller's thread, and then use one of its `run` methods."""

    _call: NativeCall | None = None
    _newest_call: NativeCall | None = None  # perhaps not yet submitted
    _gpu_call: NativeCall | None = None  # the last one on GPU arrays, once it has ended
    _launch: Launch | None = None  # of the newest call that NCCL was offered
    _key: int | None = None
    _name_text: Any = None  # Its calls point to it.
    _rank_finder: MissingRankFinder | None = None
    _waker: asyncio.Event | None = None
    _abandoned_because: str | None = None
    # Whether leaving waits for it, and reports its failure.
    must_finish = False
    # Whether an error that `result` raises goes to the script, and not to a thread of ours.
    reaches_script = True
    is_dropped = _is_over = _is_collected = False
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

    def run(self) -> Any:
        """Runs it on this thread, and returns its result."""
        try:
            self.start(background=False)
            self._drive(None)
            return self.result()
        except BaseException:
            self._abandon()
            raise

    def run_in_background(self) -> Handle[Any]:
        """Starts it on the engine's worker thread."""
        # Made first, so that an interrupt cannot leave a task with no owner.
        handle = self.new_handle()
        self.start(background=True)
        return handle

    async def run_on_loop(self) -> Any:
        """Runs it on the engine's worker thread, and awaits its result on the router's loop."""
        try:
            self.start(background=True)
            self._waker = waker = asyncio.Event()
            while not self.done():
                waker.clear()
                self._watch()
                timer = self._engine.loop.call_later(self._check_stall(), waker.set)
                try:
                    await waker.wait()
                finally:
                    timer.cancel()
            return self.result()
        except BaseException:
            self._abandon()
            raise

    def new_handle(self) -> Handle[Any]:
        """Its one handle. Leaving then waits for it, unless this thread is a daemon."""
        self.must_finish = not threading.current_thread().daemon
        return Handle(self)

    def start(self, *, background: bool) -> None:
        """Submits the first request. Without `background`, the caller must go on to wait."""
        tasks, first = self._engine.tasks, self.first
        if pre_call_hooks:
            for hook in tuple(pre_call_hooks):
                hook()
        if tasks.unattended:
            tasks.finish_oldest()
        name_key = 0
        if first.name is not None:
            name_key, self._name_text = _key_and_text_of(check_name(first.name))
        try:
            if name_key or not first.is_last:
                self._key = name_key or id(self)
                tasks.reserve(self, self._key, first.name)
            tasks.all.add(self)
            self._submit(first, name_key, background)
            if background and not first.is_last:
                self._watch()
        except BaseException:
            self._abandon()
            raise

    def wait_for(self, call: NativeCall) -> Any:
        """Like `run`, but for a call that a shortcut has submitted and owns."""
        try:
            self._call = call
            self._engine.tasks.all.add(self)
            self._drive(None)
            return self.result()
        finally:
            # Its owner is about to free it, so no other thread may still be looking.
            with self._lock:
                self._call = None
                self._retire()

    def wait_at_most(self, seconds: float | None) -> bool:
        """Returns whether the result is ready. If not, the rest is left to the background."""
        try:
            return self._drive(None if seconds is None else Deadline(seconds))
        finally:
            if not self._is_over and not self._engine.is_forked:
                self._watch()

    def done(self) -> bool:
        """Whether the result is ready. Never blocks."""
        if self._engine.is_forked and not self._is_over:
            raise KungFuError(FORKED)
        while not self._is_over:
            if (call := self._call) is None:  # It has yet to be submitted.
                return False
            if lib.kf_call_state(call.native) == _PENDING:
                self._check_stall()
                return False
            self._resume_operation(call, background=True)
        return True

    def result(self) -> Any:
        """Returns the result or raises the error, once that is ready."""
        self._is_collected = True
        if self._gpu_call is not None:
            self._order_callers_work(self._gpu_call)
        if self._error is not None:
            if self.reaches_script:
                self._engine.unreported.note_raised()
            raise self._error
        return self._result

    def drop(self) -> None:
        """Leaves it to the loop, since nobody will collect the result. Safe inside a finalizer."""
        if self._call is not None and not self._is_collected:
            self.is_dropped = True
            self._engine.finish_unattended(self)

    def finish_if_ended(self) -> None:
        """Finishes the operation if its last call has ended, and logs a mismatch nobody awaits."""
        if not self.is_running() and self.done():
            self._engine.tasks.unattended.pop(self, None)
            if self.is_dropped and isinstance(self._error, MismatchError):
                logging.getLogger("kungfu").warning(
                    "A call that nobody waited for failed: %s", self._error
                )

    def finish_or_watch(self) -> None:
        """As `finish_if_ended`, but has the loop come back to it if its call goes on."""
        with self._lock:
            self.finish_if_ended()
            if not self._is_over and self._call is not None:
                self._watch()

    def notice_end(self) -> None:
        """Wakes its awaiter or takes its next step, if its call has ended. On the loop."""
        with self._lock:
            call = self._call
            if call is None or lib.kf_call_state(call.native) == _PENDING:
                return
            self._engine.tasks.watched.pop(id(self), None)
            if self._waker is not None:
                self._waker.set()
            if self._abandoned_because or (self._waker is None and not call.request.is_last):
                self._resume_operation(call, background=True)
            if self in self._engine.tasks.unattended:
                self.finish_if_ended()

    def is_running(self) -> bool:
        """Whether its call is pending or it has more requests to make, unless it was abandoned."""
        with self._lock:
            call = self._call
            if call is None or self._is_over or self._abandoned_because:
                return False
            return bool(lib.kf_call_state(call.native) == _PENDING or not call.request.is_last)

    def unagreed_key(self) -> int | None:
        """The key of its call, or None once every rank has made that call."""
        with self._lock:
            if (call := self._call) is None or lib.kf_call_state(call.native) != _PENDING:
                return None
            return None if lib.kf_call_is_agreed(call.native) else int(call.native.key)

    def _label(self) -> str:
        call, name = self.first.signature.call, self.first.name
        return call if name is None else f'{call} "{printable(name)}"'

    def _drive(self, deadline: Deadline | None) -> bool:
        """Runs the C engine on this thread. Returns whether the result is ready by `deadline`."""
        engine = self._engine
        while not self._is_over:
            if engine.is_forked:
                raise KungFuError(FORKED)
            call = self._call
            assert call is not None
            seconds = min(_WAIT_SECONDS, self._timeout if deadline is None else deadline.time_left)
            if lib.kf_wait(engine.native, call.native, seconds) != _PENDING:
                self._resume_operation(call, background=False)
            elif threading.get_ident() == engine.loop_thread:
                raise KungFuError(ON_THE_LOOP)
            else:
                self._check_stall()
                if deadline is not None and not deadline.time_left:
                    return False
        return True

    def _abandon(self, reason: str = "the call was interrupted") -> None:
        """Stops using the caller's arrays. A submitted call goes on with copies of them."""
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
            if call.gpu is not None:
                with suppress(CudaError):
                    self._note_gpu_end(call)
                self._order_callers_work(call)
            call.release_arrays()
            self._operation.close()
            self._watch()

    def _submit(self, request: EngineRequest, key: int, background: bool) -> None:
        engine = self._engine
        program = self._compiler.program(request.signature)
        if program.peers and not program.peers <= engine.lanes.needed:
            engine.lanes.need(program.peers)
        self._newest_call = call = prepare_call(request, program, engine.arena)
        if call.gpu is not None:
            self._offer_nccl(call)
        if self._name_text is not None:
            call.native.name = self._name_text
        lib.kf_submit(engine.native, call.native, key, background)
        self._call = call

    def _watch(self) -> None:
        """Hands the call to the worker thread, and has the loop notice its end."""
        engine, call = self._engine, self._call
        assert call is not None
        engine.tasks.watched[id(self)] = self
        if lib.kf_watch(engine.native, call.native, id(self)) != _PENDING:
            engine.call_on_loop(self.notice_end)

    def _check_stall(self) -> float:
        """Warns or times out if that is due. Returns the seconds until the next check."""
        with self._lock:
            # Made only now, since most calls never wait.
            self._rank_finder = self._rank_finder or self._new_rank_finder()
            assert self._call is not None
            return self._rank_finder.check(self._call.native)

    def _new_rank_finder(self) -> MissingRankFinder:
        timer = StallTimer(self._timeout, self._engine.stall_warning, self.started)
        return MissingRankFinder(self._engine, self._label(), timer)

    def _offer_nccl(self, call: NativeCall) -> None:
        engine, program = self._engine, self._compiler.nccl_program(call.request.signature)
        if program is not None and engine.nccl.offer(call, program, engine.timeout):
            call.gpu.timeout, check = self._timeout, self._new_rank_finder().check
            self._launch = Launch(self._label(), call.native, call.gpu, call.views, check)
            engine.watch_kernel(self._launch)

    def _note_gpu_end(self, call: NativeCall) -> None:
        """Orders the rest of the operation after the call's kernel, even after an aborted one."""
        is_new, self._gpu_call = call is not self._gpu_call, call
        if is_new and (launch := self._launch) is not None and launch.native is call.native:
            (nccl := self._engine.nccl).note_verdict()
            launch.has_returned = lib.kf_call_state(call.native) == _DONE and not nccl.is_aborted
            order = partial(nccl.order, call)
            launch.views = [view for view in call.views if not view.order_own_work(order)]

    def _order_callers_work(self, call: NativeCall) -> None:
        nccl = self._engine.nccl
        if self._error is None and nccl.is_lost(call):
            self._error = self._engine.error_for(self._label())
        try:
            for view in call.views:
                view.order_callers_work(partial(nccl.order, call))
        except CudaError as error:
            self._error = self._error or error

    def _resume_operation(self, call: NativeCall, *, background: bool) -> None:
        """Once `call` has ended, submits the operation's next request, or ends the task."""
        with self._lock:
            if call is not self._call or self._is_over:
                return
            try:
                if call.gpu is not None:
                    self._note_gpu_end(call)
                if (request := self._next_request(call)) is None:
                    return self._retire()
                self._submit(request, CONTINUATION_KEY | call.native.order, background)
                is_unattended = self._abandoned_because or self in self._engine.tasks.unattended
                if background and (is_unattended or not request.is_last):
                    self._watch()
            except Exception as error:
                self._error = self._error or error
                self._abandon(str(error) or type(error).__name__)
            except BaseException:
                self._error = KungFuError(f"{self._label()} was interrupted, and has no result.")
                self._abandon()
                raise

    def _next_request(self, call: NativeCall) -> EngineRequest | None:
        """What to submit after `call`. If nothing, it stores the result or the error."""
        native, state = call.native, lib.kf_call_state(call.native)
        if self._abandoned_because:
            if state != _DONE or call.request.is_last:
                return None
            rank = self._engine.layout.rank
            return operations.refusal(self.first.signature.call, rank, self._abandoned_because)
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
            self._error = operations.mismatch_error(self._label(), sides)
        return None

    def _retire(self) -> None:
        """Marks it as over, and takes it out of the table."""
        tasks = self._engine.tasks
        if self._error is not None and self.must_finish and not self._is_over:
            self._engine.unreported.note_failure(self._error, self.started)
        self._is_over = True
        tasks.unattended.pop(self, None)
        tasks.unpolled.pop(self, None)
        tasks.all.discard(self)
        tasks.watched.pop(id(self), None)
        if self._key is not None and tasks.keyed.get(self._key) is self:
            del tasks.keyed[self._key]
