"""The peer-to-peer calls of one group.

Each method checks and captures its arguments, on any thread, and returns a call to be run.
"""

import pickle
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

import numpy as np

from kungfu.collective.arguments import as_integer, check_name
from kungfu.collective.handle import Handle
from kungfu.collective.p2p import _messages, _routes
from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._call import BLOCKING, PeerCall
from kungfu.collective.p2p._direct_call import DirectCall, Finished, adopt
from kungfu.collective.p2p._messages import WaitingMessage
from kungfu.collective.p2p._notes import DTYPE_NOTES, OBJECT, spell_dtype
from kungfu.collective.p2p._open_calls import OpenCalls
from kungfu.collective.p2p._queues import SendQueues
from kungfu.collective.p2p._routes import RECV, SEND, Route, Routes
from kungfu.collective.p2p._saved_arrays import SavedArrays, Version
from kungfu.native import KungFuError, Transfer, start_message
from kungfu.native.formatting import brief
from kungfu.transport import Router
from kungfu.transport.arrays import NUMPY_TYPES
from kungfu.transport.routing import peers_of

T = TypeVar("T")
ControlHandler = Callable[[int, bytes], object]

_LARGEST_CONTROL_MESSAGE = 1_000_000
_RANK_BYTES = 4


class PeerCalls:
    """Every peer-to-peer call of one group. It is made and closed on the router's loop."""

    def __init__(
        self,
        router: Router,
        addresses: Sequence[str],
        rank: int,
        label: str,
        timeout: float,
        stall_warning: float = 0,
        recorder: Any = None,
        is_oversubscribed: bool = False,
    ) -> None:
        self._router, self._rank = router, rank
        self._routes = routes = Routes(
            peers_of(router), addresses, rank, label, recorder, is_oversubscribed, self._take_over
        )
        # For `repeat_message`.
        self.sends, self.receives = routes.tables[SEND], routes.tables[RECV]
        self.tensor_note_end = routes.note_ends[True]
        self.members = routes.members
        self.open = OpenCalls(routes, timeout, stall_warning)
        self._queues, self._saved = SendQueues(self.open), SavedArrays(self.open)
        self._handled_names: set[str] = set()
        self._handle(_routes.QUESTION.space, self._saved.answer)

    def receivers(self) -> set[int]:
        """The other ranks that have yet to take what was put, or sent with a handle."""
        sending = [call.receivers() for call in tuple(self.open.all)]
        return self._queues.receivers().union(*sending) - {self._rank}

    def close(self) -> None:
        """Fails the pending calls, and drops what the queues hold."""
        self.open.close()
        self._queues.close()
        self._saved.clear()
        while self._handled_names:
            self._handle(self._handled_names.pop(), None)

    def note_departure(self, rank: int, *, is_lost: bool, keeps_router: bool) -> None:
        (self.open.lost if is_lost else self.open.left).add(rank)
        if keeps_router:
            self.open.leavers[rank] = monotonic()

    def repeat_in_background(
        self,
        routes: object,
        array: Any,
        rank: Any,
        name: Any,
        timeout: Any,
        finish: Callable[[], T],
    ) -> Handle[T] | None:
        """As `start_message`, which may decline. After success, `finish` gives the result."""
        if (started := start_message(routes, array, rank, name, timeout)) is True:
            return Handle(Finished(finish()))
        return Handle(DirectCall(self.open, started, array, timeout, finish)) if started else None

    def send(
        self, x: Any, dst: int, *, name: str = "", timeout: float | None = None
    ) -> PeerCall[None]:
        """Passes an array to `dst`. A large one waits for its receiver."""
        route = self._routes.get(SEND, dst, name)
        return self._send(route, SendBuffer(_learn(x), snapshot=route.rank == self._rank), timeout)

    def recv(
        self, src: int, *, name: str = "", out: Any = None, timeout: float | None = None
    ) -> PeerCall[Any]:
        """The next array of this name from `src`."""
        route, target = self._routes.get(RECV, src, name), ReceiveBuffer(_learn(out))
        return PeerCall(self.open, route, timeout, _messages.receive, target)

    def recv_any(
        self, name: str = "", out: Any = None, *, timeout: float | None = None
    ) -> PeerCall[tuple[int, Any]]:
        """The oldest array of this name from any rank, after that rank."""
        route = self._routes.get(_routes.RECV_ANY, 0, name)
        return PeerCall(self.open, route, timeout, _messages.receive, ReceiveBuffer(out))

    def probe(self, src: int | None = None, name: str = "") -> PeerCall[WaitingMessage | None]:
        """The source, dtype and shape of the message that a receive would get now, or None."""
        verb, rank = (_routes.PROBE_ANY, 0) if src is None else (_routes.PROBE, src)
        return PeerCall(self.open, self._routes.get(verb, rank, name), None, _messages.probe)

    def send_object(
        self, obj: Any, dst: int, *, name: str = "", timeout: float | None = None
    ) -> PeerCall[None]:
        """Passes a copy of a picklable object to `dst`."""
        route = self._routes.get(SEND, dst, name)
        source = SendBuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), sort=OBJECT)
        return self._send(route, source, timeout)

    def recv_object(
        self, src: int, *, name: str = "", timeout: float | None = None
    ) -> PeerCall[Any]:
        """The next object of this name from `src`."""
        route = self._routes.get(RECV, src, name)
        call = PeerCall(self.open, route, timeout, _messages.receive, ReceiveBuffer(None, OBJECT))
        call.decode = pickle.loads
        return call

    def sendrecv(
        self,
        x: Any,
        dst: int,
        src: int,
        *,
        name: str = "",
        out: Any = None,
        timeout: float | None = None,
    ) -> PeerCall[Any]:
        """Sends to `dst` and receives from `src` at once. `out` may be `x`."""
        inward = self._routes.get(RECV, src, name)
        route = self._routes.get(_routes.exchange_with(inward.rank), dst, name)
        target, is_to_self = ReceiveBuffer(out), route.rank == self._rank
        source = SendBuffer(x, snapshot=is_to_self, target=target.out)
        send = self._queues.begin_put if is_to_self else _messages.begin_send
        return PeerCall(self.open, route, timeout, _messages.exchange, source, inward, target, send)

    def put(
        self, x: Any, dst: int, *, queue: int | str, timeout: float | None = None
    ) -> PeerCall[None]:
        """Copies `x` to a queue that `dst` gets from, and waits only while that is full."""
        route = self._routes.get(_routes.PUT, dst, _check_label(queue, "queue"))
        return PeerCall(self.open, route, timeout, self._queues.put, SendBuffer(x, snapshot=True))

    def get(
        self, src: int, *, queue: int | str, out: Any = None, timeout: float | None = None
    ) -> PeerCall[Any]:
        """The oldest array of a queue that `src` puts to."""
        route = self._routes.get(_routes.GET, src, _check_label(queue, "queue"))
        return PeerCall(self.open, route, timeout, _messages.receive, ReceiveBuffer(out))

    def save(self, name: str, x: Any, *, version: Version = None) -> PeerCall[None]:
        """Keeps a copy of `x` for other ranks to request."""
        route, version = self._routes.get(_routes.SAVE, self._rank, name), _check_version(version)
        source = SendBuffer(x, snapshot=True)
        return PeerCall(self.open, route, None, self._saved.save, name, version, source)

    def request(
        self,
        rank: int,
        name: str,
        *,
        version: Version = None,
        out: Any = None,
        timeout: float | None = None,
    ) -> PeerCall[Any]:
        """A copy of what `rank` has saved."""
        route, version = self._routes.get(_routes.REQUEST, rank, name), _check_version(version)
        target = ReceiveBuffer(out)
        return PeerCall(self.open, route, timeout, self._saved.request, name, version, target)

    def ping(self, rank: int, *, timeout: float | None = None) -> PeerCall[float]:
        """The seconds of one round trip."""
        route = self._routes.get(_routes.PING, rank, "")
        return PeerCall(self.open, route, timeout, _messages.ping)

    def send_control(
        self, dst: int, name: str, data: bytes, *, timeout: float | None = None
    ) -> PeerCall[None]:
        """Has `dst` call its handler for `name` with `data`."""
        route = self._routes.get(_routes.CONTROL, dst, name)
        # Our rank goes along, since the group may spell our address otherwise than the router.
        data = self._rank.to_bytes(_RANK_BYTES) + _check_control_data(data)
        return PeerCall(self.open, route, timeout, _messages.send_bytes, data)

    def on_control(self, name: str, handler: ControlHandler | None) -> None:
        """Sets `handler(rank, data)`, plain or async, to run on the loop. For any thread."""
        name = _routes.CONTROL.space + check_name(name)
        if handler is not None and not callable(handler):
            raise TypeError(
                f"a handler is a function of (rank, data) or None, not {brief(handler)}"
            )
        if self.open.is_closed:
            if handler is not None:
                raise KungFuError("on_control failed: the group is closed")
        elif threading.get_ident() == self.open.loop_thread:
            self._handle(name, handler)
        else:
            self.open.call_on_loop(lambda: self._handle(name, handler))

    def _handle(self, name: str, handler: ControlHandler | None) -> None:
        def with_rank(peer: str, data: bytes) -> object:
            rank = int.from_bytes(data[:_RANK_BYTES])
            if len(data) < _RANK_BYTES or rank >= self._routes.size:
                raise KungFuError(f"{peer} is not a rank of this group")
            assert handler is not None
            return handler(rank, data[_RANK_BYTES:])

        if handler is None:
            self._handled_names.discard(name)
            self._router.on_control(self._routes.prefix + name, None)
        elif not self.open.is_closed:
            self._handled_names.add(name)
            self._router.on_control(self._routes.prefix + name, with_rank)

    def _send(self, route: Route, source: SendBuffer, timeout: float | None) -> PeerCall[None]:
        # A rank that waited for itself would wait for ever.
        steps = self._queues.put if route.rank == self._rank else _messages.send
        return PeerCall(self.open, route, timeout, steps, source)

    def _take_over(self, transfer: Transfer, array: Any, timeout: Any, waited: float) -> bool:
        adopt(self.open, transfer, array, timeout, monotonic() - waited, BLOCKING).run()
        return True


def _learn(x: Any) -> Any:
    """Lets C send and receive NumPy arrays of this one's dtype from now on."""
    if type(x) is np.ndarray and x.dtype not in DTYPE_NOTES and x.dtype in NUMPY_TYPES:
        DTYPE_NOTES[x.dtype] = spell_dtype(NUMPY_TYPES[x.dtype])
    return x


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
