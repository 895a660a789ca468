"""Every socket and task of one router, so that closing and forking miss none."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Collection, Coroutine, Iterable
from select import POLLIN, POLLOUT
from typing import Any

logger = logging.getLogger("kungfu")


class RouterResources:
    loop: asyncio.AbstractEventLoop  # Set when the router starts.

    def __init__(self) -> None:
        self.sockets: set[OwnedSocket] = set()
        self.abandoned = False
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Not through the loop's factory, which may start it before the caller has recorded it.
        task = asyncio.Task(work, loop=self.loop, name="kungfu-router")
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            logger.error("a task of the router failed", exc_info=task.exception())

    def cancel_tasks(self, spared: Collection[asyncio.Task[None]] = ()) -> set[asyncio.Task[None]]:
        # A control handler may be the one that closes the router.
        others = self._tasks - {asyncio.current_task(), *spared}
        for task in others:
            task.cancel()
        return others

    def abandon(self) -> None:
        """In a forked child, lets go of the sockets without disturbing the parent's."""
        self.abandoned = True
        replace_with_null(owned.socket.fileno() for owned in self.sockets)


class OwnedSocket:
    """A non-blocking socket, and its registration with the loop.

    When a socket has an error, uvloop calls back once and then forgets it. So a callback must go
    on until an operation would block, or else arrange its own next call.
    """

    def __init__(self, resources: RouterResources, sock: socket.socket) -> None:
        self.resources, self.socket, self.fd = resources, sock, sock.fileno()
        self.closed = False
        self._events = 0
        self._callback: Callable[[], None] | None = None
        resources.sockets.add(self)
        sock.setblocking(False)

    def watch(self, events: int, callback: Callable[[], None] | None = None) -> None:
        """Calls back whenever one of the poll(2) `events` holds, until told otherwise."""
        self._callback = callback
        changed, self._events = self._events ^ events, events
        # A forked child shares the loop's epoll set with its parent.
        if not changed or self.resources.abandoned:
            return
        loop = self.resources.loop
        if changed & POLLIN:
            loop.add_reader(self.fd, self._fire) if events & POLLIN else loop.remove_reader(self.fd)
        if changed & POLLOUT:
            loop.add_writer(self.fd, self._fire) if events & POLLOUT else loop.remove_writer(
                self.fd
            )

    def _fire(self) -> None:
        if self._callback is not None:
            self._callback()

    async def wait(self, events: int, timeout: float | None = None) -> None:
        """Returns when one of `events` holds or the time is up."""
        woken = asyncio.Event()
        timer = None if timeout is None else self.resources.loop.call_later(timeout, woken.set)
        self.watch(events, woken.set)
        try:
            await woken.wait()
        finally:
            self.watch(0)
            if timer is not None and not self.resources.abandoned:
                timer.cancel()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.watch(0)
            self.resources.sockets.discard(self)
            self.socket.close()


def replace_with_null(descriptors: Iterable[int]) -> None:
    """Drops descriptors but keeps their numbers taken, since their owners will close them."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        if descriptor >= 0:
            os.dup2(null, descriptor, inheritable=False)
    os.close(null)
