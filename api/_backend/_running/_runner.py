"""Runs one process group's calls, from joining to leaving.

Ranks pair their collectives by order, and a future's callback may make one, as PowerSGD's do. It
would race with the main thread's next call, and ranks would pair the wrong ones. So while the
completer holds a call, later ones from other threads queue behind it, and its callbacks go first.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, NoReturn

from kungfu._backend._operations._composition import amend
from kungfu._backend._operations._tensors import Tensor
from kungfu._backend._running._gpu import GpuWork, GroupStreams
from kungfu._backend._running._messages import TaggedMessages
from kungfu._backend._running._watchdog import CallbackWatchdog
from kungfu._backend._running._work import CollectiveWork, Completer, DoneWork, MessageWork
from kungfu._core import NonMemberGroup, closing_timeout, leave_at_exit
from kungfu.collective.engine import NcclUse, Task, finish_gpu_calls, gpu_engines
from kungfu.collective.group import GroupCore
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Operation
from kungfu.native import KungFuError
from kungfu.transport.timers import Deadline

# Threads get this long to end once the group has closed.
_JOIN_SECONDS = 5.0
# Once the group has closed, a callback holds up the errors of later calls for only this long.
_CALLBACK_SECONDS = 0.05

_open: list["GroupRunner"] = []


class GroupRunner:
    """Decides which thread runs each call of a process group. `leave(abort=...)` closes `core`."""

    def __init__(
        self,
        core: GroupCore,
        leave: Callable[..., None],
        on_failure: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        self._core, self._leave, self._engine = core, leave, core.engine
        self.messages = TaggedMessages(core)
        self.layout, self.rank = core.layout, core.layout.rank
        self.arena = self._engine.arena if len(self.layout.members) > 1 else None
        self._threads: set[threading.Thread] = set()
        self._completer = Completer(self._threads, lingers=True)
        self._completer.on_failure = on_failure
        self._watchdog = CallbackWatchdog(self._engine, self._completer)
        self._streams, self._is_closed = GroupStreams(), False
        _open.append(self)
        leave_at_exit(_close_all)

    def run(
        self, operation: Operation[None], options: Any, tensors: list[Tensor], *inputs: Tensor
    ) -> DoneWork:
        """Makes a collective call, which reads `inputs` too. `tensors` are its `Work`'s result."""
        self._refuse_if_closed()
        if (seconds := options.timeout.total_seconds()) > 0:
            operation = amend(operation, timeout=seconds)
        completer, is_async = self._completer, getattr(options, "asyncOp", True)
        is_direct = completer.is_current or not (is_async or completer.is_busy)
        device = tensors[0].device if tensors and tensors[0].is_cuda else None
        if is_direct and device is not None:
            self._streams.order_current_stream(device)
        if completer.is_current:
            completer.note_activity(in_callback=False)
            try:
                Task(self._engine, operation).run()
            except KungFuError as error:
                completer.on_failure(error)
                raise
            finally:
                completer.note_activity(in_callback=True)
            return DoneWork(tensors)
        if is_direct:
            (task := Task(self._engine, operation)).run()
            self._finish_calls_before(task.started)
            return DoneWork(tensors)
        work: DoneWork
        if device is not None:
            stream = self._streams.on(device)
            work = GpuWork(operation, tensors, [*inputs], stream, completer, self._engine)
        else:
            task = Task(self._engine, operation)
            work = CollectiveWork(tensors, task, completer, self._engine, self._finish_calls_before)
        if not is_async:
            work.wait()
        return work

    def barrier(self, options: Any) -> DoneWork:
        if gpu_engines:
            finish_gpu_calls(max(options.timeout.total_seconds(), 0) or None, repeats_errors=False)
        return self.run(self.messages.barrier(), options, [])

    def send(self, tensor: Tensor, dst: int, tag: int) -> DoneWork:
        self._refuse_if_closed()
        return MessageWork(tensor, self.messages.send(tensor, dst, tag), self._threads)

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> DoneWork:
        self._refuse_if_closed()
        return MessageWork(tensor, self.messages.receive(tensor, src, tag), self._threads)

    def nccl_use(self) -> NcclUse:
        return self._engine.nccl.use()

    def set_timeout(self, timeout: timedelta) -> None:
        self._core.set_timeout(timeout.total_seconds())

    def close(self, *, abort: bool) -> None:
        if self._is_closed or self._engine.is_forked:
            return
        self._completer.drain(0 if abort else closing_timeout() or self._engine.timeout)
        self._is_closed = self._watchdog.is_stopped = True
        _open.remove(self)
        try:
            self._leave(abort=abort)
        finally:
            self._join_threads()
            self._streams.close()

    def _finish_calls_before(self, started: float) -> None:
        """Waits for earlier calls, since in Gloo a call's end means that they have ended too."""
        self._engine.tasks.finish_started_before(started)
        self.messages.await_announced()

    def _join_threads(self) -> None:
        """Waits for the completers: one that is inside PyTorch when Python ends aborts it."""
        deadline = Deadline(_JOIN_SECONDS)
        while deadline.time_left:
            others = self._threads - {threading.current_thread()}
            if (thread := next((each for each in others if each.is_alive()), None)) is None:
                return
            thread.join(_CALLBACK_SECONDS)
            self._completer.skip_callback()

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise KungFuError("This process group has been destroyed. Make a new one.")


class RefusingRunner:
    """Stands for the runner of a group with no connections. Its calls fail as `world`'s do."""

    arena = None

    def __init__(self, world: NonMemberGroup, rank: int, size: int) -> None:
        self._world, self.rank = world, rank
        hosts = (0,) * size
        self.layout = RankLayout(hosts, max(rank, 0), has_boards=True, is_oversubscribed=False)

    def run(self, *arguments: Any) -> NoReturn:
        self._world.refuse_call()

    send = receive = nccl_use = run

    def barrier(self, options: Any) -> DoneWork:
        self._world.barrier()
        return DoneWork([])

    def set_timeout(self, timeout: timedelta) -> None:
        """Does nothing, since no call waits."""

    def close(self, *, abort: bool) -> None:
        """Does nothing, since it holds nothing."""


def _close_all(*, abort: bool) -> None:
    with ExitStack() as newest_first:
        for runner in _open:
            newest_first.callback(runner.close, abort=abort)
