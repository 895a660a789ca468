"""The thread on which a blocking script's router runs."""

import asyncio
import errno
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

import uvloop

from kungfu.collective.engine import FORKED, ON_THE_LOOP
from kungfu.collective.handle import Handle
from kungfu.native import KungFuError
from kungfu.native.limits import explain_errno

T = TypeVar("T")

# Cancelling takes one turn of the loop. This bounds the wait if a handler is blocking it.
_CANCEL_SECONDS = 5.0
_STOPPED = "The call cannot be made after kf.shutdown(). Groups must be made again after kf.init()."


def refuse_green_threads() -> None:
    """Raises where threads have become greenlets, of which the router's loop would stop all."""
    for module, question, advice in (
        ("gevent.monkey", "is_module_patched", "gevent.monkey.patch_all(thread=False)"),
        ("eventlet.patcher", "is_monkey_patched", "eventlet.monkey_patch(thread=False)"),
    ):
        is_patched = getattr(sys.modules.get(module), question, None)
        if is_patched and (is_patched("threading") or is_patched("thread")):
            raise KungFuError(
                f"KungFu needs real threads, which {module.partition('.')[0]} has replaced. "
                f"Call {advice} instead."
            )


class LoopThread:
    """Runs an event loop, and coroutines on it for other threads."""

    def __init__(self, name: str) -> None:
        self.loop = uvloop.new_event_loop()
        self.process = os.getpid()
        self._lock = threading.Lock()
        self._is_stopping = False
        # A daemon, because the interpreter joins other threads before it lets us say goodbye.
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            self.loop.close()
            raise KungFuError(f"This rank cannot join: {explain_errno(errno.EAGAIN)}.") from error

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Handle[T]:
        return Handle(self._submit(coroutine))

    def run(self, coroutine: Coroutine[Any, Any, T], *, at_most: float | None = None) -> T:
        call = self._submit(coroutine)
        try:
            if not call.wait_at_most(at_most):
                raise TimeoutError
            return call.result()
        except BaseException:
            call.cancel()
            raise

    def stop(self) -> None:
        with self._lock:
            self._is_stopping = True
            self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(_CANCEL_SECONDS)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> "LoopCall[T]":
        call = LoopCall(self, coroutine)
        try:
            refuse_green_threads()  # A script may patch them after it has joined.
            with self._lock:
                if self._is_stopping:
                    raise KungFuError(_STOPPED)
                self.loop.call_soon_threadsafe(call.begin)
        except KungFuError:
            coroutine.close()
            raise
        return call

    def _serve(self) -> None:
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCEL_SECONDS))
        self.loop.close()


class LoopCall(Generic[T]):
    """A coroutine on the loop, as another thread sees it. The coroutine has its own deadline."""

    def __init__(self, thread: LoopThread, coroutine: Coroutine[Any, Any, T]) -> None:
        self._thread, self._coroutine = thread, coroutine
        self._ended = threading.Event()

    def begin(self) -> None:
        self._task = self._thread.loop.create_task(self._coroutine)
        self._task.add_done_callback(self._end)

    def done(self) -> bool:
        if not self._ended.is_set() and os.getpid() != self._thread.process:
            raise KungFuError(FORKED)
        return self._ended.is_set()

    def wait_at_most(self, seconds: float | None) -> bool:
        if not self.done() and self._thread.is_current:
            raise KungFuError(ON_THE_LOOP)
        return self._ended.wait(seconds and min(seconds, threading.TIMEOUT_MAX))

    def result(self) -> T:
        if self._task.cancelled():
            raise KungFuError("The call was cancelled.")
        return self._task.result()

    def drop(self) -> None:
        """Does nothing, since the loop finishes the coroutine either way."""

    def cancel(self) -> None:
        """Returns once the coroutine has let go of the caller's arrays."""
        if not self._ended.is_set() and os.getpid() == self._thread.process:
            self._thread.loop.call_soon_threadsafe(lambda: self._task.cancel())
            if not self._thread.is_current:
                self._ended.wait(_CANCEL_SECONDS)

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # It belongs to whoever waits, not in the loop's log.
        self._ended.set()
