"""Runs one process group's calls, from joining to leaving.

Ranks pair their collectives by order, and a future's callback may make one, as PowerSGD's do. It
would race with the main thread's next call, and ranks would pair the wrong ones. So while the
completer holds a call, later ones from other threads queue behind it, and its callbacks go first.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from kungfu._backend._completer import Completer
from kungfu._backend._messages import Messages
from kungfu._backend._steps import amend, on_side_stream
from kungfu._backend._tensors import Tensor
from kungfu._backend._watchdog import Watchdog
from kungfu._backend._work import DoneWork, ReceiveWork, Work
from kungfu._core import CollectiveHandle, Session, closing_timeout, leave_at_exit
from kungfu.collective.engine import Task, run_blocking, run_task
from kungfu.collective.operations import Operation
from kungfu.native import KungFuError

# Threads get this long to end once the group has closed.
_JOIN_SECONDS = 5.0
# Once the group has closed, a callback holds up the errors of later calls for only this long.
_CALLBACK_SECONDS = 0.05

_open: list["Runner"] = []
# Kept for good in a forked child: freeing their loops would change the parent's epoll sets.
_inherited: list["Runner"] = []


class Runner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.messages = Messages(session)
        self._engine = session.core.engine
        self.place = self._engine.layout
        self.arena = self._engine.arena if len(self.place.members) > 1 else None
        self._threads: set[threading.Thread] = set()
        self._watchdog = Watchdog(self._engine)
        self._completer = Completer(self._threads, lingers=True, on_start=self._watchdog.watch)
        self._unfinished: dict[Work, None] = {}
        self._is_closed = False
        _open.append(self)
        leave_at_exit(_close_all)

    def run(self, operation: Operation[None], options: Any, tensors: list[Tensor]) -> DoneWork:
        self._refuse_if_closed()
        if self._unfinished:
            self._sweep()
        if (seconds := options.timeout.total_seconds()) > 0:
            operation = amend(operation, timeout=seconds)
        completer, is_async = self._completer, getattr(options, "asyncOp", True)
        if completer.is_current:
            completer.note(in_callback=False)
            try:
                run_blocking(self._engine, operation)
            finally:
                completer.note(in_callback=True)
            return DoneWork(tensors)
        if not (is_async or completer.is_busy):
            run_task(task := Task(self._engine, operation))
            self._finish_calls_before(task)
            return DoneWork(tensors)
        if tensors and tensors[0].is_cuda:
            operation = on_side_stream(operation, tensors[0].device)
        task = Task(self._engine, operation)
        task.reaches_script, is_queued = False, completer.is_busy
        handle = _InOrder(task, self._finish_calls_before, is_queued=is_queued)
        work = Work(tensors, handle, completer, self._forget, self._engine.unreported.note_raised)
        if is_queued:
            work.hand_over()
        else:
            task.start(background=True)
            self._engine.finish_unattended(task)
            self._unfinished[work] = None
        if not is_async:
            work.wait()
        return work

    def send(self, tensor: Tensor, dst: int, tag: int) -> Work:
        self._refuse_if_closed()
        return Work([tensor], self.messages.send(tensor, dst, tag), self._own_completer())

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Work:
        self._refuse_if_closed()
        return ReceiveWork([tensor], self.messages.receive(tensor, src, tag), self._own_completer())

    def set_timeout(self, seconds: float) -> None:
        self._session.core.set_timeout(seconds)

    def close(self, *, abort: bool) -> None:
        if self._is_closed or self._session.is_forked:
            return
        self._completer.wind_down(0 if abort else closing_timeout() or self._engine.timeout)
        self._is_closed = True
        self._watchdog.stop()
        _open.remove(self)
        try:
            self._session.leave(abort=abort)
        finally:
            self._join_threads()
            for work in tuple(self._unfinished):
                work.is_completed()
            self._unfinished.clear()

    def _finish_calls_before(self, task: Task) -> None:
        """As in Gloo, a call's end means that earlier ones have filled their outputs."""
        for other in list(self._engine.unattended):
            if other.started >= task.started:
                break
            other.await_end()
        self.messages.await_announced()

    def _join_threads(self) -> None:
        """A daemon thread that is inside PyTorch when Python ends aborts the process."""
        deadline = time.monotonic() + _JOIN_SECONDS
        while time.monotonic() < deadline:
            others = self._threads - {threading.current_thread()}
            if (thread := next((each for each in others if each.is_alive()), None)) is None:
                return
            thread.join(_CALLBACK_SECONDS)
            self._completer.pass_obstacle()

    def _own_completer(self) -> Completer:
        """Sends and receives end in any order, so none may queue behind another."""
        return Completer(self._threads, lingers=False)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise KungFuError("This process group has been destroyed. Make a new one.")

    def _forget(self, work: Work) -> None:
        self._unfinished.pop(work, None)

    def _sweep(self) -> None:
        """Forgets the oldest calls that nobody waited for, so that their tensors are freed."""
        with suppress(StopIteration, RuntimeError):  # The completer may empty or change it.
            while (oldest := next(iter(self._unfinished))).has_ended:
                self._forget(oldest)


class _InOrder(CollectiveHandle[None]):
    """Ends after the calls before it. If queued, it starts when the completer comes to it."""

    def __init__(self, task: Task, catch_up: Callable[[Task], None], *, is_queued: bool) -> None:
        super().__init__(task)
        self._catch_up, self._is_queued = catch_up, is_queued

    def wait(self, *, timeout: float | None = None) -> None:
        if self._is_queued:
            self._task.start(background=False)
            self._is_queued = False
        super().wait(timeout=timeout)
        self._catch_up(self._task)

    def done(self) -> bool:
        return not self._is_queued and super().done()


def _close_all(*, abort: bool) -> None:
    with ExitStack() as newest_first:
        for runner in _open:
            newest_first.callback(runner.close, abort=abort)


def _after_fork() -> None:
    while _open:
        _inherited.append(runner := _open.pop())
        runner._session.abandon_after_fork()


os.register_at_fork(after_in_child=_after_fork)
