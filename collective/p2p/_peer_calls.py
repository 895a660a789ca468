"""The peer-to-peer calls of one group.

Each call is made in two steps. The method itself, on any thread, checks and captures the
arguments. The coroutine that it returns does the rest on the router's loop.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from kungfu.collective._errors import CollectiveTimeoutError, MismatchError, Unreported
from kungfu.collective.arguments import check_name, check_rank, check_timeout
from kungfu.collective.p2p._arguments import check_control_data, check_label
from kungfu.collective.p2p._buffers import Source, Target
from kungfu.collective.p2p._channels import Channels
from kungfu.collective.p2p._links import ControlHandler, Links
from kungfu.collective.p2p._messages import Messages
from kungfu.collective.p2p._queues import Queues
from kungfu.collective.p2p._store import Store, Version
from kungfu.collective.p2p._supervisor import Call, Supervisor
from kungfu.native import KungFuError
from kungfu.transport import Router

_Result = TypeVar("_Result")
Pending = Coroutine[Any, Any, _Result]

# The first letter of a name on the wire keeps these apart.
_MESSAGE, _CONTROL, _NAMED_QUEUE, _NUMBERED_QUEUE = "mcqn"

_NOT_RECEIVING = "Does that rank receive with this name?"
_NOT_SENDING = "Does that rank send with this name?"
_NO_SENDER = "Does any rank send with this name?"
_NOT_EXCHANGING = "Do those ranks send and receive with this name?"
_QUEUE_FULL = "The queue is full. Does that rank get from it?"
_QUEUE_EMPTY = "Does that rank put to this queue?"
_NOT_ANSWERING = "Is that rank frozen, or holding the GIL?"
_GPU_BUSY = "Is a kernel stuck on the array's stream?"


class PeerCalls:
    def __init__(
        self, router: Router, addresses: Sequence[str], rank: int, prefix: str, timeout: float
    ) -> None:
        self.timeout = timeout
        self.stall_warning: float | None = 30.0
        self.left: set[int] = set()  # The ranks that have left the group in good order.
        self._first_source = 0
        self._supervisor = Supervisor()
        self._links = Links(router, addresses, rank, prefix, self._supervisor)
        self._channels = Channels(self._links)
        self._queues = Queues(self._channels, self._supervisor)
        self._messages = Messages(self._channels, self._queues, self._supervisor)
        self._store = Store(self._links, self._channels, self._supervisor)
        self._handlers: dict[str, ControlHandler] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed: asyncio.Event | None = None

    async def start(self) -> None:
        if self._loop is not None or self._closed is not None:
            raise KungFuError("a group starts only once")
        self._loop, self._supervisor.why_unusable = asyncio.get_running_loop(), None
        self._store.open()
        for name, handler in list(self._handlers.items()):
            self._links.on_control(name, handler)

    async def with_handle(self, pending: Pending[_Result], unreported: Unreported) -> _Result:
        """Runs a call that its caller may never wait for."""
        self._supervisor.unattended[task := asyncio.current_task()] = unreported
        try:
            return await pending
        finally:
            del self._supervisor.unattended[task]

    def receivers(self) -> set[int]:
        """The other ranks that have yet to take what was put, or sent with a handle."""
        calls = filter(None, map(self._supervisor.calls.get, self._supervisor.unattended))
        ranks = self._queues.receivers().union(*(call.ranks for call in calls if call.sends))
        return ranks - {self._links.rank}

    async def close(self) -> None:
        """Fails the pending calls, and drops what the queues hold."""
        if self._closed is not None:
            await self._closed.wait()
            return
        self._closed = asyncio.Event()
        try:
            await self._supervisor.end_calls()
            self._queues.report_what_is_left()
        finally:
            self._store.close()
            while self._handlers:
                self._links.on_control(self._handlers.popitem()[0], None)
            try:
                await self._supervisor.end_tasks()
                self._channels.clear()
            finally:
                self._closed.set()

    def record_with(self, recorder: Any) -> None:
        self._supervisor.recorder = recorder

    def note_leaver(self, rank: int) -> None:
        """A rank has closed the group. Its router may live on, so nothing else would tell us."""
        self._supervisor.leavers.add(rank)
        for call in self._supervisor.calls.values():
            call.mind_leavers()

    def send(
        self, x: Any, dst: int, *, name: str = "", timeout: float | None = None
    ) -> Pending[None]:
        dst, name = self._rank(dst, "dst"), check_name(name)
        call = self._call(f"send{_quoted(name)} to rank {dst}", {dst}, timeout, _NOT_RECEIVING)
        call.sends = True
        # A rank that waited for itself would wait for ever.
        queued = dst == self._links.rank
        source = Source(x, snapshot=queued)
        return _run(call, [source], self._messages.send, (dst, _MESSAGE + name), source, queued)

    def recv(
        self, src: int, *, name: str = "", out: Any = None, timeout: float | None = None
    ) -> Pending[Any]:
        src, name = self._rank(src, "src"), check_name(name)
        call = self._call(f"recv{_quoted(name)} from rank {src}", {src}, timeout, _NOT_SENDING)
        target = Target(out)
        return _run(call, [target], self._messages.receive, (src, _MESSAGE + name), target)

    def recv_any(self, out: Any, *, name: str = "", timeout: float | None = None) -> Pending[int]:
        """Fills `out` from whichever other rank sends first, and returns that rank."""
        name, rank, size = check_name(name), self._links.rank, self._links.size
        if size == 1:
            raise ValueError("cannot receive from any other rank: the group has only one")
        # Starting elsewhere each time, so that a busy sender cannot starve the others.
        self._first_source = first = (self._first_source + 1) % size
        sources = [src for src in (*range(first, size), *range(first)) if src != rank]
        call = self._call(f"recv{_quoted(name)} from any rank", set(sources), timeout, _NO_SENDER)
        call.needs_every_rank = False
        channels, target = [(src, _MESSAGE + name) for src in sources], Target(out)
        return _run(call, [target], self._messages.receive_any, channels, target, self.left)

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
        what = f"sendrecv{_quoted(name)} to rank {dst} and from rank {src}"
        call = self._call(what, {dst, src}, timeout, _NOT_EXCHANGING)
        call.sends = True
        queued, target = dst == self._links.rank, Target(out)
        source = Source(x, snapshot=queued, apart_from=target.out)
        halves = ((dst, _MESSAGE + name), source, queued, (src, _MESSAGE + name), target)
        return _run(call, [source, target], self._messages.exchange, call, *halves)

    def put(
        self, x: Any, dst: int, *, queue: int | str, timeout: float | None = None
    ) -> Pending[None]:
        dst, queue = self._rank(dst, "dst"), check_label(queue, "queue")
        call = self._call(f"put on queue {queue!r} to rank {dst}", {dst}, timeout, _QUEUE_FULL)
        call.sends = True
        source = Source(x, snapshot=True)
        return _run(call, [source], self._messages.send, (dst, _queue_name(queue)), source, True)

    def get(
        self, src: int, *, queue: int | str, out: Any = None, timeout: float | None = None
    ) -> Pending[Any]:
        src, queue = self._rank(src, "src"), check_label(queue, "queue")
        call = self._call(f"get on queue {queue!r} from rank {src}", {src}, timeout, _QUEUE_EMPTY)
        target = Target(out)
        return _run(call, [target], self._messages.receive, (src, _queue_name(queue)), target)

    def save(self, name: str, x: Any, *, version: Version = None) -> Pending[None]:
        name, version = check_name(name), _check_version(version)
        call = self._call(f"save {name!r} on rank {self._links.rank}", set(), None, _GPU_BUSY)
        source = Source(x, snapshot=True)
        return _run(call, [source], self._store.save, name, version, source)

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
        target = Target(out)
        return _run(call, [target], self._store.request, rank, name, version, target)

    def ping(self, rank: int, *, timeout: float | None = None) -> Pending[float]:
        rank = self._rank(rank, "rank")
        call = self._call(f"ping to rank {rank}", {rank}, timeout, _NOT_ANSWERING)
        return _run(call, [], self._links.ping, rank)

    def send_control(
        self, dst: int, name: str, data: bytes, *, timeout: float | None = None
    ) -> Pending[None]:
        dst, name, data = self._rank(dst, "dst"), check_name(name), check_control_data(data)
        hint = "Has that rank a handler for this name?"
        call = self._call(f"send_control {name!r} to rank {dst}", {dst}, timeout, hint)
        call.sends = True
        return _run(call, [], self._links.send_control, dst, _CONTROL + name, data)

    def on_control(self, name: str, handler: ControlHandler | None) -> None:
        """`handler(rank, data)`, plain or async, runs on the loop. Any thread may set it."""
        name = _CONTROL + check_name(name)
        if handler is not None and not callable(handler):
            raise TypeError(f"a handler is a function of (rank, data) or None, not {handler!r}")
        if self._closed is not None:
            if handler is not None:
                raise KungFuError("on_control failed: the group is closed")
        elif self._loop is None or self._loop is _running_loop():
            self._set_handler(name, handler)
        else:
            self._loop.call_soon_threadsafe(self._set_handler, name, handler)

    def _set_handler(self, name: str, handler: ControlHandler | None) -> None:
        if self._closed is not None:
            return
        if handler is None:
            self._handlers.pop(name, None)
        else:
            self._handlers[name] = handler
        if self._loop is not None:
            self._links.on_control(name, handler)

    def _rank(self, rank: Any, what: str) -> int:
        return check_rank(rank, self._links.size, what)

    def _call(self, what: str, ranks: set[int], timeout: float | None, hint: str) -> Call:
        seconds = check_timeout(timeout, self.timeout)
        return Call(self._supervisor, what, ranks, seconds, self.stall_warning, hint)


async def _run(
    call: Call,
    buffers: list[Source | Target],
    work: Callable[..., Pending[_Result]],
    *arguments: Any,
) -> _Result:
    try:
        with call:
            return await work(*arguments)
    except (CollectiveTimeoutError, MismatchError) as error:
        call.note_failure(error)
        raise
    finally:
        for buffer in buffers:
            buffer.release()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _check_version(version: Any) -> Version:
    return None if version is None else check_label(version, "version")


def _queue_name(queue: int | str) -> str:
    return f"{_NAMED_QUEUE if isinstance(queue, str) else _NUMBERED_QUEUE}{queue}"


def _quoted(name: str) -> str:
    return f" {name!r}" if name else ""
