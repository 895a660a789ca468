"""Watches the sockets of resumable links, whichever thread reads and writes them."""

import asyncio
import contextlib
import os
import select
from collections.abc import Callable

from kungfu.transport.connections._resources import RouterResources


class LinkMonitor:
    """Reports a socket's end at once, and calls `check` every `interval` while links are in use.

    The loop cannot wait for a socket's end without waking for all its data, so this has an epoll
    set of its own. `check` returns whether to go on. A link that stirs signals `activity_fd`.
    """

    def __init__(
        self, resources: RouterResources, interval: float, check: Callable[[], bool]
    ) -> None:
        self._resources, self._interval, self._check = resources, interval, check
        self._callbacks: dict[int, Callable[[int], None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        with contextlib.ExitStack() as unless_made:
            self._epoll = unless_made.enter_context(select.epoll())
            self.activity_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            unless_made.pop_all()
        # Once, until the checks have stopped again.
        self._epoll.register(self.activity_fd, select.EPOLLIN | select.EPOLLONESHOT)
        resources.loop.add_reader(self._epoll.fileno(), self._dispatch)

    def watch(self, fd: int, events: int, callback: Callable[[int], None]) -> None:
        """Calls back with the epoll events when the socket ends, or has one of `events`."""
        change = self._epoll.modify if fd in self._callbacks else self._epoll.register
        change(fd, events | select.EPOLLRDHUP)
        self._callbacks[fd] = callback

    def forget(self, fd: int) -> None:
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._resources.loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
        os.close(self.activity_fd)

    def _dispatch(self) -> None:
        # A forked child shares the epoll set with its parent.
        if self._resources.abandoned:
            return
        for fd, events in self._epoll.poll(0):
            if fd == self.activity_fd:
                self._timer = self._resources.loop.call_later(self._interval, self._tick)
            elif callback := self._callbacks.get(fd):
                callback(events)

    def _tick(self) -> None:
        if self._resources.abandoned:
            return
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.activity_fd)
        if self._check():
            self._timer = self._resources.loop.call_later(self._interval, self._tick)
        else:
            self._epoll.modify(self.activity_fd, select.EPOLLIN | select.EPOLLONESHOT)
