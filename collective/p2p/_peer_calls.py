"""The peer-to-peer calls of one group.

Each call is made in two steps. The method itself, on any thread, checks and captures the
arguments. The coroutine that it returns does the rest on the router's loop.
"""

import asyncio
import threading
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from kungfu.collective.arguments import as_integer, check_name, check_rank
from kungfu.collective.handle import UnreportedFailure
from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._channels import Channels
from kungfu.collective.p2p._group_router import ControlHandler, GroupRouter, PeerCall
from kungfu.collective.p2p._messages import Messenger
from kungfu.collective.p2p._queues import SendQueues
from kungfu.collective.p2p._saved_arrays import SavedArrays, Version
from kungfu.native import KungFuError
from kungfu.transport import Router
from kungfu.transport.arguments import check_timeout

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

# The first letter of a name on the wire keeps these apart.
_MESSAGE, _CONTROL, _NAMED_QUEUE, _NUMBERED_QUEUE = "mcqn"
_LARGEST_CONTROL_MESSAGE = 1_000_000

_NOT_RECEIVING = "Does that rank receive with this name?"
_NOT_SENDING = "Does that rank send with this name?"
_NO_SENDER = "Does any rank send with this name?"
_NOT_EXCHANGING = "Do those ranks send and receive with this name?"
_QUEUE_FULL = "The queue is full. Does that rank get from it?"
_QUEUE_EMPTY = "Does that rank put to this queue?"
_NOT_ANSWERING = "Is that rank frozen, or holding the GIL?"
_GPU_BUSY = "Is a kernel stuck on the array's stream?"


class PeerCalls:
    """Every peer-to-peer call of one group. It is made and closed on the router's loop."""

    def __init__(
        self,
        router: Router,
        addresses: Sequence[str],
        rank: int,
        prefix: str,
        timeout: float,
        stall_warning: float = 0,
        recorder: Any = None,
    ) -> None:
        self.timeout = timeout
        self.left: set[int] = set()  # The ranks that have left the group in good order.
        self._first_source = 0
        self.router = GroupRouter(router, addresses, rank, prefix, stall_warning, recorder)
        self._channels = Channels(self.router)
        self._queues = SendQueues(self._channels)
        self._messenger = Messenger(self._channels, self._queues, self.left)
        self._saved = SavedArrays(self._channels)
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()

    async def with_handle(self, pending: Pending[T], unreported: UnreportedFailure) -> T:
        """Runs a call that its caller may never wait for."""
        self.router.with_handles[task := asyncio.current_task()] = unreported
        try:
            return await pending
        finally:
            del self.router.with_handles[task]

    def receivers(self) -> set[int]:
        """The other ranks that have yet to take what was put, or sent with a handle."""
        calls = filter(None, map(self.router.calls.get, self.router.with_handles))
        ranks = self._queues.receivers().union(*(call.ranks for call in calls if call.sends))
        return ranks - {self.router.rank}

    async def close(self) -> None:
        """Fails the pending calls, and drops what the queues hold."""
        try:
            await self.router.end_calls()
            self._queues.report_what_is_left()
        finally:
            self._saved.clear()
            await self.router.end_background_work()
            self._channels.held.clear()

    def note_leaver(self, rank: int) -> None:
        """Fails the calls that need a rank which has closed the group but kept its router."""
        self.router.leavers.add(rank)
        for call in self.router.calls.values():
            call.check_leavers()

    def send(
        self, x: Any, dst: int, *, name: str = "", timeout: float | None = None
    ) -> Pending[None]:
        dst, name = self._rank(dst, "dst"), check_name(name)
        call = self._call(f"send{_quoted(name)} to rank {dst}", {dst}, timeout, _NOT_RECEIVING)
        call.sends = True
        # A rank that waited for itself would wait for ever.
        source = SendBuffer(x, snapshot=dst == self.router.rank)
        return call.run([source], self._messenger.send, (dst, _MESSAGE + name), source)

    def recv(
        self, src: int, *, name: str = "", out: Any = None, timeout: float | None = None
    ) -> Pending[Any]:
        src, name = self._rank(src, "src"), check_name(name)
        call = self._call(f"recv{_quoted(name)} from rank {src}", {src}, timeout, _NOT_SENDING)
        target = ReceiveBuffer(out)
        return call.run([target], self._messenger.receive, (src, _MESSAGE + name), target)

    def recv_any(self, out: Any, *, name: str = "", timeout: float | None = None) -> Pending[int]:
        """Fills `out` from whichever other rank sends first, and returns that rank."""
        name, rank, size = check_name(name), self.router.rank, self.router.size
        if size == 1:
            raise ValueError("cannot receive from any other rank: the group has only one")
        # Starting elsewhere each time, so that a busy sender cannot starve the others.
        self._first_source = first = (self._first_source + 1) % size
        sources = [src for src in (*range(first, size), *range(first)) if src != rank]
        call = self._call(f"recv{_quoted(name)} from any rank", set(sources), timeout, _NO_SENDER)
        call.needs_every_rank = False
        channels, target = [(src, _MESSAGE + name) for src in sources], ReceiveBuffer(out)
        return call.run([target], self._messenger.receive_any, channels, target)

    def sendrecv(
        self,
        x: Any,
        dst: int,
        src: int,
        *,
        name: str = "",
        out: Any = None,
        timeout: float | None = None,
    ) -> Pending[Any]:
        dst, src, name = self._rank(dst, "dst"), self._rank(src, "src"), check_name(name)
        label = f"sendrecv{_quoted(name)} to rank {dst} and from rank {src}"
        call = self._call(label, {dst, src}, timeout, _NOT_EXCHANGING)
        call.sends = True
        target = ReceiveBuffer(out)
        source = SendBuffer(x, snapshot=dst == self.router.rank, target=target.out)
        halves = ((dst, _MESSAGE + name), source, (src, _MESSAGE + name), target)
        return call.run([source, target], self._messenger.exchange, call, *halves)

    def put(
        self, x: Any, dst: int, *, queue: int | str, timeout: float | None = None
    ) -> Pending[None]:
        dst, queue = self._rank(dst, "dst"), _check_label(queue, "queue")
        call = self._call(f"put on queue {queue!r} to rank {dst}", {dst}, timeout, _QUEUE_FULL)
        call.sends = True
        source = SendBuffer(x, snapshot=True)
        return call.run([source], self._messenger.send, (dst, _queue_name(queue)), source)

    def get(
        self, src: int, *, queue: int | str, out: Any = None, timeout: float | None = None
    ) -> Pending[Any]:
        src, queue = self._rank(src, "src"), _check_label(queue, "queue")
        call = self._call(f"get on queue {queue!r} from rank {src}", {src}, timeout, _QUEUE_EMPTY)
        target = ReceiveBuffer(out)
        return call.run([target], self._messenger.receive, (src, _queue_name(queue)), target)

    def save(self, name: str, x: Any, *, version: Version = None) -> Pending[None]:
        name, version = check_name(name), _check_version(version)
        call = self._call(f"save {name!r} on rank {self.router.rank}", set(), None, _GPU_BUSY)
        source = SendBuffer(x, snapshot=True)
        return call.run([source], self._saved.save, name, version, source)

    def request(
        self,
        rank: int,
        name: str,
        *,
        version: Version = None,
        out: Any = None,
        timeout: float | None = None,
    ) -> Pending[Any]:
        rank, name, version = self._rank(rank, "rank"), check_name(name), _check_version(version)
        call = self._call(f"request {name!r} from rank {rank}", {rank}, timeout, _NOT_ANSWERING)
        target = ReceiveBuffer(out)
        return call.run([target], self._saved.request, rank, name, version, target)

    def ping(self, rank: int, *, timeout: float | None = None) -> Pending[float]:
        rank = self._rank(rank, "rank")
        call = self._call(f"ping to rank {rank}", {rank}, timeout, _NOT_ANSWERING)
        return call.run([], self.router.ping, rank)

    def send_control(
        self, dst: int, name: str, data: bytes, *, timeout: float | None = None
    ) -> Pending[None]:
        dst, name, data = self._rank(dst, "dst"), check_name(name), _check_control_data(data)
        hint = "Has that rank a handler for this name?"
        call = self._call(f"send_control {name!r} to rank {dst}", {dst}, timeout, hint)
        call.sends = True
        return call.run([], self.router.send_control, dst, _CONTROL + name, data)

    def on_control(self, name: str, handler: ControlHandler | None) -> None:
        """Sets `handler(rank, data)`, plain or async, to run on the loop. For any thread."""
        name = _CONTROL + check_name(name)
        if handler is not None and not callable(handler):
            raise TypeError(f"a handler is a function of (rank, data) or None, not {handler!r}")
        if self.router.is_closed:
            if handler is not None:
                raise KungFuError("on_control failed: the group is closed")
        elif threading.get_ident() == self._loop_thread:
            self.router.on_control(name, handler)
        else:
            self._loop.call_soon_threadsafe(self.router.on_control, name, handler)

    def _rank(self, rank: Any, what: str) -> int:
        return check_rank(rank, self.router.size, what)

    def _call(self, label: str, ranks: set[int], timeout: float | None, hint: str) -> PeerCall:
        return PeerCall(self.router, label, ranks, check_timeout(timeout, self.timeout), hint)


def _queue_name(queue: int | str) -> str:
    return f"{_NAMED_QUEUE if isinstance(queue, str) else _NUMBERED_QUEUE}{queue}"


def _quoted(name: str) -> str:
    return f" {name!r}" if name else ""


def _check_label(label: Any, what: str) -> int | str:
    """Checks the label of a version or a queue."""
    if isinstance(label, str):
        return check_name(label, what)
    number = as_integer(label, what, "an integer or a string")
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} must fit in 64 bits")
    return number


def _check_version(version: Any) -> int | str | None:
    return None if version is None else _check_label(version, "version")


def _check_control_data(data: Any) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a control message must be bytes, not {type(data).__name__}")
    if (length := memoryview(data).nbytes) > _LARGEST_CONTROL_MESSAGE:
        raise ValueError(
            f"a control message may take {_LARGEST_CONTROL_MESSAGE} bytes, but this one takes "
            f"{length}. Use send or put for bulk data."
        )
    return bytes(data)
