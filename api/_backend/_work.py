"""What a process group's calls return."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from kungfu._backend._tensors import Tensor
from kungfu._core import Handle
from kungfu.collective import CollectiveTimeoutError

if TYPE_CHECKING:
    from kungfu._backend._completer import Completer


class DoneWork(dist.Work):  # type: ignore[misc]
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
    """Whoever waits drives the call. Only a future or a timeout hands it to the completer."""

    def __init__(
        self,
        tensors: list[Tensor],
        handle: Handle[Any],
        completer: "Completer",
        on_end: Callable[["Work"], object] | None = None,
        on_error_shown: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(tensors)
        self._handle: Handle[Any] | None = handle
        self._completer, self._on_end, self._on_error_shown = completer, on_end, on_error_shown
        self._lock, self._ended = threading.RLock(), threading.Event()
        self.is_handed_over = self.is_awaited = False
        self._value: Any = None
        self._error: Exception | None = None
        self._promise = self._future = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._completer.is_current:
            self._completer.catch_up(self)
        elif timeout or self.is_handed_over:
            self.hand_over()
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
        if not self.is_handed_over and (handle := self._handle) is not None and handle.done():
            self.complete()
        return self._ended.is_set()

    @property
    def has_ended(self) -> bool:
        """Unlike `is_completed`, it waits for no earlier call."""
        return (handle := self._handle) is None or (not self.is_handed_over and handle.done())

    def exception(self) -> BaseException | None:
        if not self.is_completed() or self._error is None:
            return None
        self._on_error_shown()
        return self._error

    def get_future(self) -> Any:
        with self._lock:
            if self._future is None:
                self._promise = promise = self._new_future()
                # `set_exception` only stores a value, which DDP would take for tensors and crash
                # on. An exception in a callback is what fails a future in a way that C++ sees.
                self._future = promise.then(lambda _: self._outcome())
        if self._handle is None:
            self._keep_promise()
        elif self._completer.is_current:
            self._completer.catch_up(self)
        else:
            self.hand_over()
        return self._future

    def hand_over(self) -> None:
        with self._lock:
            if not self.is_handed_over and self._handle is not None:
                self.is_handed_over = True
                self._completer.take(self)

    def complete(self) -> None:
        """Waits for the call, and then runs its future's callbacks."""
        if (handle := self._handle) is not None:
            self._completer.note(in_callback=False)
            try:
                self._value = handle.wait()
            except Exception as error:
                # The call's own error comes again. A signal handler's leaves the call running.
                if not self._completer.is_current and not _has_ended(handle):
                    raise
                self._error = error
            self._handle = None
        self._completer.note(in_callback=True)
        self._keep_promise()
        self._ended.set()
        if self._on_end is not None:
            self._on_end(self)

    def release_waiters(self) -> None:
        """Without waiting for the callbacks, if the call itself has ended."""
        if self._handle is None:
            self._ended.set()

    def _keep_promise(self) -> None:
        with self._lock:
            promise, self._promise = self._promise, None
        if promise is not None:
            promise.set_result(None)

    def _outcome(self) -> list[Tensor]:
        if self._error is not None:
            self._on_error_shown()
            raise self._error
        return self._tensors


class ReceiveWork(Work):
    """Its handle gives the sender's rank."""

    def _source_rank(self) -> int:
        self.wait()
        return int(self._value)

    source_rank = _source_rank


def _has_ended(handle: Handle[Any]) -> bool:
    try:
        return handle.done()
    except Exception:
        return True
