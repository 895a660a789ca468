"""One peer-to-peer call on its way, whichever form it was made in.

What it does is a generator of steps, which posts transfers and yields the one to wait for, or None
while a GPU copies. Whoever looks at the call runs the steps that are due.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Generic, TypeVar

from kungfu.collective._errors import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.collective.engine import FORKED, ON_THE_LOOP
from kungfu.collective.handle import Handle
from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._open_calls import OpenCalls
from kungfu.collective.p2p._routes import Route
from kungfu.native import (
    TRANSFERRED,
    WAITING,
    KungFuError,
    RecordedCall,
    Transfer,
    lib,
    post_transfer,
    record_call,
)
from kungfu.transport.arguments import check_timeout
from kungfu.transport.timers import Deadline, StallTimer

T = TypeVar("T")
Steps = Generator[Transfer | None, None, T]

_FIRST_FAULT_OF_PEER = int(lib.KF_PEER_GONE)
BLOCKING, WITH_HANDLE, AWAITED = range(3)
# Python runs signal handlers only between waits, and a signal may have gone to another thread.
WAIT_SECONDS = 0.05
# Lets a call with no time left still finish what is ready for it.
_GRACE_SECONDS = 0.01
# A sleep takes far longer than a small copy to a GPU.
_POLLING_SECONDS, _POLLING_PAUSE = 200e-6, 1e-3


class PeerCall(Generic[T]):
    """Make it on the caller's thread, and then use one of its `run` methods."""

    form = BLOCKING
    # Whether its next step is due before anybody may ask for its result.
    has_urgent_step = False
    _recorded: RecordedCall | None = None
    # Applied to its result by whoever asks for that, since it may run the user's code.
    decode: Callable[[Any], T] | None = None
    _awaited: Transfer | None = None
    _is_over = False
    _result: T
    _error: BaseException | None = None
    _timer: StallTimer | None = None
    _woken: asyncio.Future[None] | None = None

    def __init__(
        self,
        calls: OpenCalls,
        route: Route,
        timeout: float | None,
        steps: Callable[..., Steps[T]],
        *arguments: Any,
    ) -> None:
        """It runs `steps(self, *arguments)`, and then releases the buffers among those."""
        self.calls, self.route, self._arguments = calls, route, arguments
        self._timeout = calls.timeout if timeout is None else check_timeout(timeout, 0)
        # Those that are retracted when it ends.
        self.transfers: list[tuple[Transfer, Route]] = []
        self.steps = steps(self, *arguments)
        self.started = monotonic()
        self._lock = threading.RLock()

    def post(self, route: Route, options: int, memory: Any, note: bytes) -> Transfer:
        """For the steps."""
        transfer = post_transfer(route.peer, route.mode | options, route.key, memory, note)
        self.transfers.append((transfer, route))
        return transfer

    def resume(self, transfer: Transfer, started: float, form: int) -> None:
        """Makes it a call that C has begun. Its steps go on from the transfer's end."""
        self.transfers.append((transfer, self.route))
        self._awaited, self._recorded = transfer, transfer.recorded
        self.started, self.form = started, form

    def run(self) -> T:
        """Runs it on this thread, and returns its result."""
        try:
            if threading.get_ident() == self.calls.loop_thread:
                raise KungFuError(ON_THE_LOOP)
            self._begin()
            if not self._advance():
                self.wait_at_most(None)
            return self.result()
        except BaseException as error:
            self._abort(error)
            raise

    def run_in_background(self) -> Handle[T]:
        self.form = WITH_HANDLE
        try:
            self._begin()
            if not self._advance():
                self.register()
                if self.has_urgent_step:
                    self.calls.call_on_loop(self._follow)
            return Handle(self)
        except BaseException as error:
            self._abort(error)
            raise

    async def run_on_loop(self) -> T:
        """Runs it on the router's loop, and awaits its result."""
        self.form, loop = AWAITED, self.calls.loop
        try:
            self._begin()
            # Only the loop moves bytes. It turns after the call has its place, and before its end.
            if not self._is_over and (self.route.mode & lib.KF_PROBES or self.calls.must_yield()):
                await asyncio.sleep(0)
            while not (self._advance() or self._check_stall()):
                self.register()
                self._woken = loop.create_future()
                self._watch(self._wake)
                await self._woken
            return self.result()
        except BaseException as error:
            self._abort(error)
            raise

    def wait_at_most(self, seconds: float | None) -> bool:
        """Moves the bytes on this thread. Returns whether the result is ready in time."""
        deadline = None if seconds is None else Deadline(seconds)
        while not self._is_over:
            self._refuse_if_forked()
            if threading.get_ident() == self.calls.loop_thread:
                raise KungFuError(ON_THE_LOOP)
            longest = min(WAIT_SECONDS, self._timeout + _GRACE_SECONDS)
            if deadline is not None:
                longest = min(longest, deadline.time_left)
            if (awaited := self._awaited) is None:
                time.sleep(min(longest, self._polling_pause()))
            else:
                awaited.wait(longest, self.route.yields)
            if not (self._advance() or self._check_stall()) and deadline and not deadline.time_left:
                return False
        return True

    def done(self) -> bool:
        if self._is_over:
            return True
        self._refuse_if_forked()
        if (awaited := self._awaited) is not None:
            awaited.wait(0, False)
        return self._advance() or self._check_stall()

    def result(self) -> T:
        if (error := self._error) is None:
            encoded, decode = self._result, self.decode
            if decode is not None:
                self._result, self.decode = decode(encoded), None
            return self._result
        if self.form != AWAITED and isinstance(error, Exception):
            self.calls.on_raised(error)
        raise error

    def drop(self) -> None:
        """Does nothing, since the loop's sweeps finish the call either way."""

    def check(self) -> bool:
        if self._is_quiet() or not self._lock.acquire(blocking=False):
            return False
        try:
            # An awaited call takes its message only on its own task, which may yet be cancelled.
            return (self.form != AWAITED and self._advance()) or self._check_stall()
        finally:
            self._lock.release()

    def receivers(self) -> set[int]:
        is_open = self.form == WITH_HANDLE and not self.check()
        return self._ranks(lib.KF_SENDS) if is_open else set()

    def register(self) -> None:
        """Has the loop sweep it."""
        with self._lock:
            if not self._is_over:
                self.calls.all[self] = None
                self.calls.keep_sweeping()
                if self.calls.is_closed:
                    self._check_stall()

    def _abort(self, error: BaseException) -> None:
        with self._lock:
            if not self._is_over:
                self._end(error)

    def _begin(self) -> None:
        """Runs its first step, unless C has."""
        if self._recorded is None:
            if self.calls.is_closed:
                raise KungFuError(f"{self.route.label} failed: the group is closed")
            self._recorded = record_call(self.route.recorder, self.route.journal_label)
            self._step()

    def _advance(self) -> bool:
        """Runs the steps that are due. Returns whether the call is over."""
        with self._lock:
            while not self._is_over:
                # Read first, so that the steps never go on from a fault that came meanwhile.
                is_waiting = self._awaited is not None and self._awaited.state == WAITING
                for transfer, route in self.transfers:
                    if transfer.state >= _FIRST_FAULT_OF_PEER:
                        if not (self.calls.is_closed and self._check_stall()):
                            self._fail(self.calls.fault_of(transfer, route))
                        return True
                if is_waiting:
                    return False
                self._step()
                if self._awaited is None:
                    break
            return self._is_over

    def _step(self) -> None:
        try:
            self._awaited = next(self.steps)
        except StopIteration as stop:
            self._result = stop.value
            self._end(None)
        except Exception as error:
            self._fail(error)
        except BaseException:
            self._end(KungFuError(f"{self.route.label} was interrupted, and has no result."))
            raise

    def _check_stall(self) -> bool:
        """Warns or fails if that is due. Returns whether the call is over."""
        calls, route = self.calls, self.route
        with self._lock:
            if self._is_over:
                return True
            if calls.is_closed:
                self._end(
                    KungFuError(f"{route.label} failed: the group was closed during the call")
                )
                return True
            timer = self._stall_timer()
            error: Exception | None = None
            # A receive from any rank no longer needs the others once its message has begun.
            if (calls.lost or calls.left) and not (route.rank is None and self._has_message()):
                ranks = None if route.rank is None else self._ranks()
                error = calls.departure(ranks, self.started)
            if error is None and timer.waited >= timer.limit:
                if seconds := timer.take_warning():
                    calls.warn(self, seconds)
                elif timer.waited >= timer.timeout + _GRACE_SECONDS:
                    error = self._timeout_error()
            if error is not None and (self._awaited is None or self._awaited.state == WAITING):
                self._fail(error)
            return self._is_over

    def _is_quiet(self) -> bool:
        """Whether it surely needs nothing, which a sweep of many calls must find out quickly."""
        awaited, transfers = self._awaited, self.transfers
        if awaited is None or len(transfers) != 1 or awaited.state or transfers[0][0].state:
            return False
        return not self.calls.is_due(self._timeout, self.started)

    def _has_message(self) -> bool:
        return any(transfer.arrival() for transfer, _ in self.transfers)

    def _stall_timer(self) -> StallTimer:
        # Made only now, since most calls never wait.
        if self._timer is None:
            warning = self.calls.stall_warning if self.route.hint else 0
            self._timer = StallTimer(self._timeout, warning, self.started)
        return self._timer

    def _ranks(self, verbs: int = -1) -> set[int]:
        """The ranks that it waits for."""
        waiting = [route for each, route in self.transfers if each.state < TRANSFERRED]
        return {route.rank for route in waiting if route.mode & verbs and route.rank is not None}

    def _timeout_error(self) -> CollectiveTimeoutError:
        routes, reason, cause = self.calls.routes, self.route.hint, None
        for transfer, route in self.transfers:
            if transfer.state == WAITING and route.rank is not None:
                report = routes.members.get(route.rank).dial_report(route.mode)
                if report is not None and report[1] is not None:
                    reason, cause = f"Could not connect: {report[1]}", report[1]
        others = set(range(routes.size)) - {routes.rank}
        error = CollectiveTimeoutError(
            f"{self.route.label} timed out after {self._timeout:g} s. {reason}",
            others if self.route.rank is None else self._ranks(),
        )
        error.__cause__ = cause
        return error

    def _fail(self, error: Exception) -> None:
        if isinstance(error, PeerLostError | MismatchError):
            error.args = (f"{self.route.label} failed: {error}",)
        # A receive that nobody waits for may time out, and that is no fault.
        is_late_send = isinstance(error, CollectiveTimeoutError) and self.route.mode & lib.KF_SENDS
        if self.form == WITH_HANDLE and (is_late_send or isinstance(error, MismatchError)):
            self.calls.on_failure(error, self.started)
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self._error, calls = error, self.calls
        if error is not None:
            for transfer, _ in self.transfers:
                transfer.retract()
            self.steps.close()
        for argument in self._arguments:
            if isinstance(argument, (SendBuffer, ReceiveBuffer)) and argument.mirror is not None:
                argument.release()
        self._is_over, self._awaited, self._arguments, self.transfers = True, None, (), []
        calls.all.pop(self, None)
        if self._recorded is not None:
            self._recorded.end(error is not None)
        self._wake()

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def _refuse_if_forked(self) -> None:
        if self.calls.routes.peers.resources.abandoned:
            raise KungFuError(FORKED)

    def _polling_pause(self) -> float:
        spin = min(_POLLING_SECONDS, lib.kf_spin_seconds())
        return 0 if monotonic() - self.started < spin else _POLLING_PAUSE

    def _watch(self, callback: Callable[[], None]) -> None:
        """On the loop, has it call back when a step or the stall timer is due."""
        if (awaited := self._awaited) is None:
            self.calls.loop.call_later(self._polling_pause(), callback)
            return
        watch = self.calls.routes.peers.mailbox.watch
        deadline = monotonic() + self._stall_timer().due_in + _GRACE_SECONDS
        # The others too, since any of them may fail.
        states = [
            watch(each, callback, deadline) for each, _ in self.transfers if each is not awaited
        ]
        if watch(awaited, callback, deadline) or max(states, default=0) >= _FIRST_FAULT_OF_PEER:
            self.calls.loop.call_soon(callback)

    def _follow(self) -> None:
        """On the loop, runs each step of a call with a handle as soon as it is due."""
        if not self._lock.acquire(blocking=False):
            self.calls.loop.call_later(_POLLING_PAUSE, self._follow)
            return
        try:
            if not self.check() and self.has_urgent_step:
                self._watch(self._follow)
        finally:
            self._lock.release()
