"""Runs one process group's calls, from joining to leaving.

Ranks pair their collectives by order, and a future's callback may make one, as PowerSGD's do. It
would race with the main thread's next call, and ranks would pair the wrong ones. So while the
completer holds a call, later ones from other threads queue behind it, and its callbacks go first.
"""

import os
import threading
import time
from contextlib import ExitStack
from typing import Any

from kungfu._backend._completer import Completer
from kungfu._backend._messages import Messages
from kungfu._backend._steps import amend, on_side_stream
from kungfu._backend._tensors import Tensor
from kungfu._backend._watchdog import CallbackWatchdog
from kungfu._backend._work import CollectiveWork, DoneWork, ReceiveWork, Work
from kungfu._core import Session, closing_timeout, leave_at_exit
from kungfu.collective.engine import Task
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
        self._completer = Completer(self._threads, lingers=True)
        self._watchdog = CallbackWatchdog(self._engine, self._completer)
        self._is_closed = False
        _open.append(self)
        leave_at_exit(_close_all)

    def run(self, operation: Operation[None], options: Any, tensors: list[Tensor]) -> DoneWork:
        self._refuse_if_closed()
        if (seconds := options.timeout.total_seconds()) > 0:
            operation = amend(operation, timeout=seconds)
        completer, is_async = self._completer, getattr(options, "asyncOp", True)
        if completer.is_current:
            completer.note(in_callback=False)
            try:
                Task(self._engine, operation).run()
            finally:
                completer.note(in_callback=True)
            return DoneWork(tensors)
        if not (is_async or completer.is_busy):
            (task := Task(self._engine, operation)).run()
            self._finish_calls_before(task.started)
            return DoneWork(tensors)
        if tensors and tensors[0].is_cuda:
            operation = on_side_stream(operation, tensors[0].device)
        task = Task(self._engine, operation)
        work = CollectiveWork(tensors, task, completer, self._engine, self._finish_calls_before)
        if completer.is_busy:
            work.queue(task)
        else:
            task.start(background=True)
            self._engine.finish_unattended(task)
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

    def _finish_calls_before(self, started: float) -> None:
        """As in Gloo, a call's end means that earlier ones have filled their outputs."""
        for other in list(self._engine.tasks.unattended):
            if other.started >= started:
                break
            other.wait_at_most(None)
        self.messages.await_announced()

    def _join_threads(self) -> None:
        """A daemon thread that is inside PyTorch when Python ends aborts the process."""
        deadline = time.monotonic() + _JOIN_SECONDS
        while time.monotonic() < deadline:
            others = self._threads - {threading.current_thread()}
            if (thread := next((each for each in others if each.is_alive()), None)) is None:
                return
            thread.join(_CALLBACK_SECONDS)
            self._completer.skip_callback()

    def _own_completer(self) -> Completer:
        """Sends and receives end in any order, so none may queue behind another."""
        return Completer(self._threads, lingers=False)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise KungFuError("This process group has been destroyed. Make a new one.")


def _close_all(*, abort: bool) -> None:
    with ExitStack() as newest_first:
        for runner in _open:
            newest_first.callback(runner.close, abort=abort)


def _after_fork() -> None:
    while _open:
        _inherited.append(runner := _open.pop())
        runner._session.abandon_after_fork()


os.register_at_fork(after_in_child=_after_fork)
