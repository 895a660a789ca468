"""What the `*_async` calls return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from kungfu._loop import LoopCall
from kungfu.collective import PeerLostError
from kungfu.collective._arguments import check_timeout
from kungfu.collective._running import Task

T = TypeVar("T")


class Handle(ABC, Generic[T]):
    """A call that runs in the background. Leave its arrays alone until `wait` has returned."""

    __slots__ = ("__weakref__",)

    @abstractmethod
    def wait(self, *, timeout: float | None = None) -> T:
        """Returns the call's result, or raises its error. `timeout` brings its deadline forward."""

    @abstractmethod
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""


class CollectiveHandle(Handle[T]):
    __slots__ = ("_task",)

    def __init__(self, task: Task) -> None:
        self._task = task

    def wait(self, *, timeout: float | None = None) -> T:
        try:
            result: T = self._task.wait(timeout)
        except BaseException:
            self._task.keep_going()
            raise
        return result

    def done(self) -> bool:
        return self._task.poll()

    def __del__(self) -> None:
        self._task.drop()


class PeerHandle(Handle[T]):
    __slots__ = ("_call", "_check", "_on_lost")

    def __init__(
        self,
        call: LoopCall[T],
        check: Callable[[], None],
        on_lost: Callable[[tuple[int, ...]], None],
    ) -> None:
        self._call, self._check, self._on_lost = call, check, on_lost

    def wait(self, *, timeout: float | None = None) -> T:
        self.done()
        try:
            return self._call.wait(None if timeout is None else check_timeout(timeout, 0))
        except PeerLostError as error:
            self._on_lost(error.ranks)
            raise

    def done(self) -> bool:
        if not self._call.done():
            self._check()
        return self._call.done()
