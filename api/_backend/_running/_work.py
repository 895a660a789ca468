"""What a process group's calls return."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from kungfu._backend._operations._tensors import Tensor
from kungfu._backend._running._completer import Completer
from kungfu.collective import CollectiveTimeoutError
from kungfu.collective.engine import Engine, Task
from kungfu.collective.waiting import Handle


class DoneWork(dist.Work):  # type: ignore[misc]
    """A call that has already succeeded."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def synchronize(self) -> None:
        """Nothing is left on any stream once a call has completed."""

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        future = self._new_future()
        future.set_result(self._tensors)
        return future

    def _new_future(self) -> Any:
        devices = {tensor.device for tensor in self._tensors if tensor.is_cuda}
        return torch.futures.Future(devices=list(devices))


class Work(DoneWork):
    """An open call. Its waiter drives it, unless a future or a timeout needs the completer."""

    def __init__(self, tensors: list[Tensor], handle: Handle[Any], completer: Completer) -> None:
        super().__init__(tensors)
        self._handle: Handle[Any] | None = handle  # None once the call has ended.
        self._completer = completer
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._is_handed_over = self.is_awaited = False
        self._value: Any = None
        self._error: Exception | None = None
        self._promise = self._future = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._completer.is_current:
            self._completer.catch_up(self)
        elif timeout or self._is_handed_over:
            self._hand_over()
            self.is_awaited |= not timeout
            if not self._ended.wait(seconds := timeout.total_seconds() if timeout else None):
                raise CollectiveTimeoutError(
                    f"The call did not end within the {seconds:g} s given to wait(). It goes on "
                    "until the group's timeout, and its tensors are in use until then."
                )
        else:
            self.complete()
        self._outcome()
        return True

    def is_completed(self) -> bool:
        if not self._is_handed_over and (handle := self._handle) is not None and handle.done():
            self.complete()
        return self._ended.is_set()

    def exception(self) -> BaseException | None:
        return self._show_error() if self.is_completed() else None

    def get_future(self) -> Any:
        with self._lock:
            if self._future is None:
                self._promise = promise = self._new_future()
                # `set_exception` only stores a value, which DDP would take for tensors and crash
                # on. An exception in a callback is what fails a future in a way that C++ sees.
                self._future = promise.then(lambda _: self._outcome())
        if self._handle is None:
            self._complete_future()
        elif self._completer.is_current:
            self._completer.catch_up(self)
        else:
            self._hand_over()
        return self._future

    def complete(self) -> None:
        """Waits for the call, and then runs its future's callbacks."""
        if (handle := self._handle) is not None:
            self._completer.mark(in_callback=False)
            try:
                self._value = self._wait_for(handle)
            except Exception as error:
                # The call's own error comes again. A signal handler's leaves the call running.
                if not self._completer.is_current and not _has_ended(handle):
                    raise
                self._error = error
            self._handle = None
        self._completer.mark(in_callback=True)
        self._complete_future()
        self._ended.set()

    def release_waiters(self) -> None:
        """Lets `wait` return before the callbacks have, if the call itself has ended."""
        if self._handle is None:
            self._ended.set()

    def _hand_over(self) -> None:
        with self._lock:
            if not self._is_handed_over and self._handle is not None:
                self._is_handed_over = True
                self._completer.take(self)

    def _wait_for(self, handle: Handle[Any]) -> Any:
        return handle.wait()

    def _show_error(self) -> Exception | None:
        return self._error

    def _complete_future(self) -> None:
        with self._lock:
            promise, self._promise = self._promise, None
        if promise is not None:
            promise.set_result(None)

    def _outcome(self) -> list[Tensor]:
        if (error := self._show_error()) is not None:
            raise error
        return self._tensors


class CollectiveWork(Work):
    """A collective. It starts at once, or when a busy completer comes to it.

    It ends only after `finish_earlier` has ended those that were started before it.
    """

    def __init__(
        self,
        tensors: list[Tensor],
        task: Task,
        completer: Completer,
        engine: Engine,
        finish_earlier: Callable[[float], None],
    ) -> None:
        super().__init__(tensors, task.new_handle(), completer)
        # The completer may collect its error, which the script has then yet to see.
        task.reaches_script, self._unreported = False, engine.unreported
        self._started, self._finish_earlier = task.started, finish_earlier
        self._queued = task if completer.is_busy else None
        if self._queued is not None:
            self._hand_over()
        else:
            task.start(background=True)
            engine.finish_unattended(task)

    def _wait_for(self, handle: Handle[Any]) -> None:
        task, self._queued = self._queued, None
        if task is not None:
            task.start(background=False)
        handle.wait()
        self._finish_earlier(self._started)

    def _show_error(self) -> Exception | None:
        if self._error is not None:
            self._unreported.note_raised()
        return self._error


class ReceiveWork(Work):
    """A receive, whose handle gives the sender's rank."""

    def _source_rank(self) -> int:
        self.wait()
        return int(self._value)

    source_rank = _source_rank


def _has_ended(handle: Handle[Any]) -> bool:
    try:
        return handle.done()
    except Exception:
        return True
