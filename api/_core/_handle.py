"""What the `*_async` calls return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from threading import current_thread
from time import monotonic
from typing import Generic, TypeVar

from kungfu._core._loop import LoopCall
from kungfu.collective.arguments import check_timeout
from kungfu.collective.engine import Task
from kungfu.native import KungFuError

T = TypeVar("T")


class _StillRunningError(KungFuError, TimeoutError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The call has not ended after {seconds:g} s. It can be waited for again.")


class Handle(ABC, Generic[T]):
    """A call that runs in the background. Leave its arrays alone until `wait` has returned."""

    __slots__ = ("__weakref__",)

    @abstractmethod
    def wait(self, *, timeout: float | None = None) -> T:
        """Returns the call's result, or raises its error.

        After `timeout` seconds it raises `TimeoutError`, and the call goes on.
        """

    @abstractmethod
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""


class CollectiveHandle(Handle[T]):
    __slots__ = ("_task",)

    def __init__(self, task: Task) -> None:
        self._task, task.must_finish = task, not current_thread().daemon

    def wait(self, *, timeout: float | None = None) -> T:
        try:
            if timeout is not None:
                deadline = monotonic() + check_timeout(timeout, 0)
                while not self._task.drive(max(0, deadline - monotonic())):
                    if monotonic() >= deadline:
                        raise _StillRunningError(timeout)
            result: T = self._task.wait()
        except BaseException:
            self._task.keep_going()
            raise
        return result

    def done(self) -> bool:
        return self._task.poll()

    def __del__(self) -> None:
        self._task.drop()


class PeerHandle(Handle[T]):
    __slots__ = ("_call", "_check", "_on_error")

    def __init__(
        self,
        call: LoopCall[T],
        check: Callable[[], None],
        on_error: Callable[[KungFuError], None],
    ) -> None:
        self._call, self._check, self._on_error = call, check, on_error

    def wait(self, *, timeout: float | None = None) -> T:
        self.done()
        if timeout is not None:
            if not self._call.wait_at_most(check_timeout(timeout, 0)):
                raise _StillRunningError(timeout)
        try:
            return self._call.wait()
        except KungFuError as error:
            self._on_error(error)
            raise

    def done(self) -> bool:
        if not self._call.done():
            self._check()
        return self._call.done()
