"""The loop's side of a router's mailbox, which frames and matches messages in C."""

import asyncio
import math
import weakref
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from kungfu.native import WAITING, Transfer, address_of, collect_transfers, ffi, lib
from kungfu.native.limits import explain_errno
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.errors import TransportError

# Looking for deadlines that have passed takes at most a fixed share of the time.
_PAUSE_PER_WATCHER = 5e-6


def wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Mailbox:
    """Calls back on the loop when a watched transfer moves on, or the mailbox has a notice."""

    native: Any = None  # until it is opened
    any_peer = 0  # the address of the `kf_peer` that stands for any
    # A thread moves the bytes in place of the loop, and other threads may wait for transfers.
    # An embedded router has none: its loop is the waiter, and a hop between threads would double a
    # round trip.
    has_thread = False

    def __init__(self, resources: RouterResources) -> None:
        self._resources = resources
        # Each callback has a deadline. They share one timer, which a short wait never touches.
        self._watchers: dict[Transfer, dict[Callable[[], None], float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_deadline = math.inf
        # Both get a peer's number, and then the kinds to dial or a control message's name.
        self.on_peer: Callable[[int, int], None] = lambda number, wanted: None
        self.on_control: Callable[[int, bytes], None] = lambda number, name: None
        self._is_open = False

    def open(self) -> None:
        if not (native := lib.kf_mailbox_new(self.has_thread)):
            raise TransportError(f"the router cannot start: {explain_errno(ffi.errno)}.")
        any_peer = lib.kf_mailbox_any_peer(native)
        self.native, self._address, self.any_peer = native, address_of(native), address_of(any_peer)
        # If the router is dropped, this stops the thread before the links are freed.
        weakref.finalize(self, _free, native, any_peer).atexit = False
        self._resources.loop.add_reader(lib.kf_mailbox_descriptor(native), self.collect)
        self._is_open = True

    def watch(self, transfer: Transfer, callback: Callable[[], None], deadline: float) -> int:
        """Returns the state. If that is WAITING, calls back once, on a change or at `deadline`."""
        if (state := transfer.watch()) == WAITING:
            self._watchers.setdefault(transfer, {})[callback] = deadline
            if deadline < self._next_deadline:
                self._set_timer(deadline)
        return state

    def unwatch(self, transfer: Transfer) -> None:
        self._watchers.pop(transfer, None)

    def collect(self) -> None:
        # A forked child may run the loop that it inherited.
        if self._resources.abandoned:
            return
        self._call_watchers(iter(collect_transfers(self._address)))

    def _call_watchers(self, transfers: Iterator[Transfer | None]) -> None:
        try:
            for transfer in transfers:
                if transfer is None:
                    self._read_notices()
                else:
                    for callback in self._watchers.pop(transfer, ()):
                        callback()
        except BaseException:  # A program may survive a KeyboardInterrupt in its handler.
            self._resources.loop.call_soon(self._call_watchers, transfers)
            raise

    def begin_closing(self) -> None:
        """Fails every transfer but the sends that have a connection, which may yet be flushed."""
        if self._is_open:
            lib.kf_mailbox_begin_closing(self.native)

    def close(self) -> None:
        if self._is_open and not self._resources.abandoned:
            self._is_open = False
            self._resources.loop.remove_reader(lib.kf_mailbox_descriptor(self.native))
            lib.kf_mailbox_close(self.native)
            self.collect()
            self._set_timer(math.inf)

    def _set_timer(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._next_deadline = None, deadline
        if deadline < math.inf:
            seconds = max(deadline - monotonic(), _PAUSE_PER_WATCHER * len(self._watchers))
            self._timer = self._resources.loop.call_later(seconds, self._call_overdue)

    def _call_overdue(self) -> None:
        if self._resources.abandoned:
            return
        now, overdue, earliest = monotonic(), [], math.inf
        for transfer, callbacks in tuple(self._watchers.items()):
            for callback, deadline in tuple(callbacks.items()):
                if deadline <= now:
                    overdue.append(callback)
                    del callbacks[callback]
                else:
                    earliest = min(earliest, deadline)
            if not callbacks:
                del self._watchers[transfer]
        self._set_timer(earliest)
        for callback in overdue:
            self._resources.loop.call_soon(callback)

    def _read_notices(self) -> None:
        notice = ffi.new("kf_notice *")
        while lib.kf_mailbox_take_notice(self.native, notice):
            if notice.key_size < 0:
                self.on_peer(notice.peer, notice.wanted)
            else:
                self.on_control(notice.peer, ffi.unpack(notice.key, notice.key_size))


def _free(native: Any, any_peer: Any) -> None:
    lib.kf_mailbox_close(native)
    lib.kf_peer_release(any_peer)
