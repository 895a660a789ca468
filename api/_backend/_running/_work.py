"""What a process group's calls return, and the thread that completes their futures in order."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from kungfu._backend._operations._tensors import Tensor
from kungfu._frameworks._torch_distributed import never_compiled
from kungfu.collective import CollectiveTimeoutError
from kungfu.collective.engine import Engine, Task
from kungfu.collective.handle import Handle, UnreportedFailure

# The thread outlasts the gap between training steps, so that a step does not pay for starting one.
_IDLE_SECONDS = 10.0


class _OpenCall(Protocol):
    def done(self) -> bool: ...
    def wait(self) -> Any: ...


@never_compiled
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
        """Does nothing, since the stream of the call is the one that waits for it."""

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


@never_compiled
class Work(DoneWork):
    """An open call. Its waiter drives it, unless a future or a timeout needs the completer."""

    def __init__(
        self,
        tensors: list[Tensor],
        handle: _OpenCall,
        completer: "Completer",
        unreported: UnreportedFailure | None = None,
    ) -> None:
        super().__init__(tensors)
        self._handle: _OpenCall | None = handle  # None once the call has ended.
        self._completer, self._unreported = completer, unreported
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._is_handed_over = self.is_awaited = False
        self._error: Exception | None = None
        self._promise = self._future = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._completer.is_current:
            self._completer.complete_up_to(self)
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
            self._completer.complete_up_to(self)
        else:
            self._hand_over()
        return self._future

    def complete(self) -> None:
        """Waits for the call, and then runs its future's callbacks."""
        if (handle := self._handle) is not None:
            self._completer.note_activity(in_callback=False)
            try:
                self._wait_for(handle)
            except Exception as error:
                # The call's own error comes again. A signal handler's leaves the call running.
                if not self._completer.is_current and not _has_ended(handle):
                    raise
                self._error = error
                self._completer.on_failure(error)
            self._handle = None
        self._completer.note_activity(in_callback=True)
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

    def _wait_for(self, handle: _OpenCall) -> None:
        handle.wait()

    def _show_error(self) -> Exception | None:
        if self._error is not None and self._unreported is not None:
            self._unreported.note_raised()
        return self._error

    def _complete_future(self) -> None:
        with self._lock:
            promise, self._promise = self._promise, None
        if promise is not None:
            promise.set_result(self._tensors)  # It notes the streams of those on a GPU.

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
        completer: "Completer",
        engine: Engine,
        finish_earlier: Callable[[float], None],
    ) -> None:
        super().__init__(tensors, task.new_handle(), completer, engine.unreported)
        # The completer may collect its error, which the script has then yet to see.
        task.reaches_script = False
        self._started, self._finish_earlier = task.started, finish_earlier
        self._queued = task if completer.is_busy else None
        if self._queued is not None:
            self._hand_over()
        else:
            task.start(background=True)
            engine.finish_unattended(task)

    def _wait_for(self, handle: _OpenCall) -> None:
        task, self._queued = self._queued, None
        if task is not None:
            task.start(background=False)
        handle.wait()
        self._finish_earlier(self._started)


@never_compiled
class MessageWork(DoneWork):
    """A send or a receive. Only a future or a timeout makes a `Work` and a completer for it.

    Each has its own completer, since they end in any order.
    """

    _work: Work | None = None

    def __init__(self, tensor: Tensor, handle: Handle[Any], threads: set[threading.Thread]) -> None:
        dist.Work.__init__(self)
        self._tensors, self._handle, self._threads = [tensor], handle, threads

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout or self._work is not None:
            return self._as_work().wait(timeout)
        self._handle.wait()
        return True

    def is_completed(self) -> bool:
        return self._handle.done() if self._work is None else self._work.is_completed()

    def exception(self) -> BaseException | None:
        return self._as_work().exception()

    def get_future(self) -> Any:
        return self._as_work().get_future()

    def _source_rank(self) -> int:
        self.wait()
        return int(self._handle.wait())

    source_rank = _source_rank

    def _as_work(self) -> Work:
        # Through `setdefault`, since two threads may ask at once.
        return self._work or self.__dict__.setdefault(
            "_work", Work(self._tensors, self._handle, Completer(self._threads, lingers=False))
        )


class Completer:
    """Completes calls in order, on a thread that starts on demand and ends when idle.

    `threads` collects the running threads, for the owner to join before Python ends.
    """

    def __init__(self, threads: set[threading.Thread], *, lingers: bool) -> None:
        self._threads, self._lingers = threads, lingers
        self.on_start: Callable[[threading.Thread], None] = lambda thread: None
        # Gets the errors of calls, which a future would turn into plain RuntimeErrors.
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self._waiting: OrderedDict[Work, None] = OrderedDict()
        self._changed = threading.Condition()
        self.thread: threading.Thread | None = None
        self._work: Work | None = None  # the one that the thread is completing
        self._callback: object = None
        self.is_busy = False

    @property
    def is_current(self) -> bool:
        thread = self.thread
        return thread is not None and thread.ident == threading.get_ident()

    @property
    def blocking_callback(self) -> object:
        """A token that identifies the callback which is holding up calls or a wait, or None."""
        is_awaited = (work := self._work) is not None and work.is_awaited
        return self._callback if self._waiting or is_awaited else None

    def note_activity(self, *, in_callback: bool) -> None:
        """Says whether this thread is in a callback, or in a call, which has its own deadline."""
        if self.is_current:
            self._callback = object() if in_callback else None

    def take(self, work: Work) -> None:
        with self._changed:
            if self.thread is None:
                self._start_thread()
            self._waiting[work] = None
            self.is_busy = True
            self._changed.notify_all()

    def complete_up_to(self, work: Work) -> None:
        """Completes calls up to `work` at once, for a callback that needs it."""
        while (earlier := self._next_up_to(work)) is not None:
            earlier.complete()
        work.complete()

    def skip_callback(self) -> None:
        """Goes on with a new thread if a callback blocks. For a group whose calls can only fail."""
        with self._changed:
            if self.blocking_callback is not None and self._work is not None:
                self._work.release_waiters()
                self._start_thread()

    def drain(self, seconds: float) -> None:
        """Waits up to `seconds` for the queued calls, and has the thread end after the last."""
        with self._changed:
            self._lingers = False
            self._changed.notify_all()
            if not self.is_current:
                self._changed.wait_for(
                    lambda: not self.is_busy, min(seconds, threading.TIMEOUT_MAX)
                )

    def _start_thread(self) -> None:
        self._threads -= {old for old in tuple(self._threads) if not old.is_alive()}
        # A daemon, because the interpreter joins other threads before calls can be ended.
        thread = threading.Thread(target=self._serve, name="kungfu-futures", daemon=True)
        thread.start()
        self.thread, self._callback = thread, None
        self._threads.add(thread)
        self.on_start(thread)

    def _serve(self) -> None:
        while (work := self._next()) is not None:
            work.complete()
            del work  # Its tensors must not outlive it while this thread is idle.

    def _next(self) -> Work | None:
        with self._changed:
            if not self.is_current:
                return None
            self._work = self._callback = None
            if not self._waiting:
                self.is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or not self._lingers, _IDLE_SECONDS)
            if self._waiting:
                self._work = self._waiting.popitem(last=False)[0]
                return self._work
            self.thread = None
            return None

    def _next_up_to(self, work: Work) -> Work | None:
        with self._changed:
            return self._waiting.popitem(last=False)[0] if work in self._waiting else None


def _has_ended(handle: _OpenCall) -> bool:
    try:
        return handle.done()
    except Exception:
        return True
