"""The `Router`: checks each call's arguments, and hands it to the `RouterCore`."""

import asyncio
import os
import socket
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, Self, overload

from kungfu.native import TRANSFERRED, ffi, lib, post_transfer
from kungfu.native.formatting import brief
from kungfu.transport.addresses import advertised, host_of, is_wildcard
from kungfu.transport.arguments import (
    check_kind,
    check_seconds,
    check_timeout,
    encode_name,
    readable_bytes,
    writable_bytes,
)
from kungfu.transport.connections._handshaker import Handshaker, Purpose
from kungfu.transport.connections._lanes import AcceptLane, Lane, OpenChannel, OpenLane
from kungfu.transport.connections._tcp import LinkTimes
from kungfu.transport.connections._tls import TLS, TlsContext
from kungfu.transport.errors import PeerGoneError, TransportError
from kungfu.transport.kinds import Kind
from kungfu.transport.routing._callee import CallHandler
from kungfu.transport.routing._calls import Calls
from kungfu.transport.routing._core import RouterCore
from kungfu.transport.routing._envelopes import CALL, END, ITEM, STREAM
from kungfu.transport.routing._handlers import ControlHandlers, Handler
from kungfu.transport.routing._peer_events import PeerCallback
from kungfu.transport.routing._peer_table import PeerTable
from kungfu.transport.routing._waiting import wait_for_transfer, yield_counter
from kungfu.transport.secret import default_secret

# A lane usually comes sooner, and then no connection is spent on watching its peer.
_WATCH_LANE_PEER_AFTER = 0.25
_SEND = lib.KF_SENDS | lib.KF_UNATTENDED
_RECEIVE = lib.KF_RECEIVES | lib.KF_UNATTENDED | lib.KF_ASKS_BUFFER
_PING = lib.KF_CONTROL | lib.KF_PINGS | lib.KF_UNATTENDED

_started: "weakref.WeakSet[Router]" = weakref.WeakSet()


class Router:
    """Exchanges messages and calls with other routers, on the loop that starts it and no other.

    `timeout` is the default deadline of calls, and a link outlasts outages of `link_timeout`.
    Peers must agree on `secret`, `job_id`, `version`, `encrypt` and the use of `tls`. An empty
    `secret` stands for the default one. `advertise` is what peers dial, if not the address bound.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        secret: bytes = b"",
        job_id: str = "",
        version: int = 0,
        advertise: str | None = None,
        shared_memory: bool = True,
        timeout: float = 1800,
        link_timeout: float = 30,
        encrypt: bool = False,
        tls: TLS | None = None,
        family: int = socket.AF_UNSPEC,
    ) -> None:
        if is_wildcard(host_of(advertised(address, advertise, 0))) and advertise is not None:
            raise ValueError(f"peers cannot dial advertise={advertise!r}. Name one of its hosts.")
        if not isinstance(secret, bytes):
            raise TypeError(f"secret= is bytes, not {type(secret).__name__}")
        encode_name(job_id, "job_id=")
        if not isinstance(version, int):
            raise TypeError(f"version= is an integer, not {version!r}")
        if not 0 <= version < 1 << 64:
            raise ValueError(f"version= must be from 0 to 2**64 - 1, not {version}")
        if family not in (socket.AF_UNSPEC, socket.AF_INET, socket.AF_INET6):
            raise ValueError(f"family= is socket.AF_UNSPEC, AF_INET or AF_INET6, not {family!r}")
        if not isinstance(encrypt, bool):
            raise TypeError(f"encrypt= is True or False, not {encrypt!r}")
        if tls is not None and not isinstance(tls, TLS):
            raise TypeError(f"tls= is TLS(certificate, key, authority), not {type(tls).__name__}")
        if check_seconds(link_timeout, "link_timeout=") == 0:
            raise ValueError("link_timeout= must be more than 0 seconds")
        self.shared_memory = bool(shared_memory)
        self.timeout = check_seconds(timeout, "timeout=")
        self._bind, self._advertise = address, advertise
        secret, times = secret or default_secret(), LinkTimes.for_timeout(link_timeout)
        context = TlsContext(tls, secret) if encrypt or tls is not None else None
        self._handshaker = Handshaker(secret, job_id, version, self.shared_memory, times, context)
        self._core = RouterCore(self._handshaker, family, self.timeout)
        self._handlers = ControlHandlers(self._core)
        self._calls = Calls(self._core)
        self._close_hooks: list[Callable[[float], Awaitable[None]]] = [self._calls.close]
        self._must_yield = yield_counter()
        self._closed: asyncio.Event | None = None

    @property
    def address(self) -> str:
        """What peers call this router: "host:port"."""
        if not self._handshaker.address:
            raise TransportError(f"the router {self._core.why_unusable}")
        return self._handshaker.address

    @property
    def peers(self) -> list[str]:
        """The routers that are connected to this one, in the order in which they joined."""
        return [peer.name for peer in self._core.peers.events.present]

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        if self in _started or self._closed is not None:
            raise TransportError("a router starts only once. Make a new one.")
        core = self._core
        core.resources.loop = asyncio.get_running_loop()
        _started.add(self)
        try:
            core.mailbox.open()
            address = await core.listener.bind(self._bind, self._advertise)
            if self._closed is not None:
                raise TransportError("the router was closed while it started")
        except BaseException:
            core.listener.close()
            core.mailbox.close()
            _started.discard(self)
            raise
        self._handshaker.address = address
        core.why_unusable, core.started_at = None, time.monotonic()

    async def close(self, *, timeout: float | None = None) -> None:
        """Delivers what was sent, for at most `timeout` (by default `link_timeout`), and closes."""
        seconds = check_timeout(timeout, self._handshaker.times.timeout)
        if self._core.resources.abandoned:
            return
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self._close, seconds)
            for hook in self._close_hooks:
                closing.push_async_callback(hook, seconds)

    async def _close(self, seconds: float) -> None:
        if self._closed is not None:
            await self._closed.wait()
            return
        self._closed = asyncio.Event()
        self._core.why_unusable = "is closed"
        try:
            await self._core.close(seconds)
        finally:
            self._closed.set()

    def abandon_after_fork(self) -> None:
        """Lets go of every connection without disturbing the parent's. A fork calls it."""
        self._core.why_unusable = "belongs to the process that this one was forked from"
        if self in _started:
            self._core.resources.abandon()
        for lane in self._core.lanes.open:
            # The child lacks the rings' memory, and may have caught a link's lock held.
            lane.link.incoming = lane.link.outgoing = lane.link.resumable = ffi.NULL

    async def send(
        self,
        peer: str,
        name: str,
        payload: Any,
        *,
        kind: Kind = Kind.PEER_TO_PEER,
        timeout: float | None = None,
    ) -> None:
        """Sends, and returns when `payload` may be reused. A large one waits for its receiver."""
        core, seconds = self._running(), check_timeout(timeout, self.timeout)
        key, mode = encode_name(name), _SEND | check_kind(kind)
        data = payload if type(payload) is bytes else readable_bytes(payload)
        if len(data) > lib.KF_LARGEST_CONTROL and kind is Kind.CONTROL:
            raise ValueError(
                f"a control message may take {lib.KF_LARGEST_CONTROL} bytes, but {name!r} takes "
                f"{len(data)}. Send it as Kind.PEER_TO_PEER."
            )
        if (target := core.peers.reach(peer)).has_gap:
            raise target.gone_error()
        transfer = post_transfer(target.handle, mode, key, data, b"")
        if transfer.state != TRANSFERRED or self._must_yield():
            await wait_for_transfer(core.peers, transfer, mode, target, name, seconds)

    @overload
    async def recv(
        self,
        peer: str,
        name: str,
        *,
        kind: Kind = ...,
        into: None = ...,
        timeout: float | None = ...,
    ) -> bytes: ...

    @overload
    async def recv(
        self, peer: str, name: str, *, kind: Kind = ..., into: object, timeout: float | None = ...
    ) -> bytes | memoryview: ...

    async def recv(
        self,
        peer: str,
        name: str,
        *,
        kind: Kind = Kind.PEER_TO_PEER,
        into: object = None,
        timeout: float | None = None,
    ) -> bytes | memoryview:
        """The peer's next message of this name: bytes, or a view of the part of `into` it fills."""
        core, seconds = self._running(), check_timeout(timeout, self.timeout)
        buffer = None if into is None else writable_bytes(into)
        key, mode = encode_name(name), _RECEIVE | check_kind(kind)
        # Not `reach`: it would wait on a restarted server for a reply that the old one owed.
        source, leftovers = core.peers.get(peer), core.peers.leftovers
        address, is_plain = (source.replaces or source).address, peer is not source.name
        if leftovers.drops and (is_plain or source.is_gone):
            leftovers.raise_for_drop(address, kind, key)
        if address in leftovers.peers and is_plain:
            for earlier in [each for each in leftovers.peers[address] if each is not source]:
                with suppress(PeerGoneError):
                    return await self.recv(
                        earlier.name, name, kind=kind, into=into, timeout=seconds
                    )
        if source.has_gap:
            raise source.gone_error()
        transfer = post_transfer(source.handle, mode, key, buffer, b"")
        if transfer.state != TRANSFERRED or self._must_yield():
            room = 0 if buffer is None else len(buffer)
            await wait_for_transfer(core.peers, transfer, mode, source, name, seconds, room)
        data: bytes | memoryview = transfer.take() if buffer is None else buffer[: transfer.take()]
        return data

    async def recv_any(
        self, name: str, *, kind: Kind = Kind.PEER_TO_PEER, timeout: float | None = None
    ) -> tuple[str, bytes]:
        """The oldest message of this name from any peer, after that peer's address."""
        core, seconds = self._running(), check_timeout(timeout, self.timeout)
        key, mode = encode_name(name), _RECEIVE | check_kind(kind)
        if core.peers.leftovers.drops:
            core.peers.leftovers.raise_for_drop(None, kind, key)
        transfer = post_transfer(core.mailbox.any_peer, mode, key, None, b"")
        if transfer.state != TRANSFERRED or self._must_yield():
            await wait_for_transfer(core.peers, transfer, mode, None, name, seconds)
        data = transfer.take()
        return core.peers.by_number[transfer.sender].name, data

    async def ping(self, peer: str, *, timeout: float | None = None) -> float:
        """The seconds of one round trip to the peer's loop, not counting any dialling."""
        core, seconds = self._running(), check_timeout(timeout, self.timeout)
        if (target := core.peers.reach(peer)).replaces is not None:
            # Messages that wait for this dial fail if it finds the router that was lost.
            await core.run(OpenChannel(), target, seconds, f"pinging {peer}")
        transfer = post_transfer(target.handle, _PING, b"", None, b"")
        await wait_for_transfer(core.peers, transfer, _PING, target, "", seconds)
        return transfer.ping_ns / 1e9

    async def call(
        self, peer: str, name: str, payload: Any = None, timeout: float | None = None
    ) -> Any:
        """Runs the peer's handler of this name at most once, and returns its reply."""
        self._running()
        encode_name(name)
        seconds = check_timeout(timeout, self.timeout)
        caller, call = await self._calls.begin(CALL, peer, name, payload, seconds)
        try:
            return (await caller.next_reply(call))[1]
        finally:
            caller.finish(call)

    async def stream(
        self, peer: str, name: str, payload: Any = None, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        """As `call`, but yields what the handler yields. `timeout` is for the whole stream."""
        self._running()
        encode_name(name)
        seconds, sort = check_timeout(timeout, self.timeout), ITEM
        caller, call = await self._calls.begin(STREAM, peer, name, payload, seconds)
        try:
            while sort == ITEM:
                sort, reply = await caller.next_reply(call)
                if sort != END:
                    yield reply
        finally:
            caller.finish(call)

    def serve(self, name: str, handler: CallHandler | None) -> None:
        """Answers calls of this name with what `handler(peer, data)` returns or yields."""
        encode_name(name)
        _check_function(handler, "a handler is a function of (peer, data)")
        if handler is None:
            self._calls.handlers.pop(name, None)
        else:
            self._calls.handlers[name] = handler

    def on_peer(self, callback: PeerCallback | None) -> None:
        """Calls `callback(peer, event)` with "joined", also for present peers, "left" or "lost"."""
        _check_function(callback, "the callback is a function of (peer, event)")
        self._core.peers.events.set_callback(callback)

    def on_control(self, name: str, handler: Handler | None) -> None:
        """Calls `handler(peer, data)`, plain or async, for each control message of this name."""
        _check_function(handler, "a handler is a function of (peer, data)")
        self._handlers.set(encode_name(name), handler)

    def mark_lost(self, peer: str, reason: str) -> None:
        """Fails the calls that need `peer`, once what it has already sent has been read."""
        if self._closed is None:
            self._running().peers.get(peer).mark_lost(reason)

    async def open_lane(
        self,
        peer: str,
        name: str,
        *,
        kind: Kind = Kind.PEER_TO_PEER,
        rings: bool = False,
        timeout: float | None = None,
    ) -> Lane:
        """Dials a new connection, and returns without waiting for the peer to accept it.

        A `Kind.CONTROL` lane fails when its link goes dark. It must be read promptly or stay quiet.
        """
        purpose = Purpose(check_kind(kind), encode_name(name), rings, is_raw=True)
        return await self._open_lane(peer, name, purpose, timeout)

    async def _open_lane(
        self, peer: str, name: str, purpose: Purpose, timeout: float | None
    ) -> Lane:
        core, seconds = self._running(), check_timeout(timeout, self.timeout)
        call = OpenLane(purpose)
        await core.run(
            call, core.peers.reach(peer), seconds, f"opening the lane {name!r} to {peer}"
        )
        assert call.lane is not None
        return call.lane

    async def accept_lane(self, peer: str, name: str, *, timeout: float | None = None) -> Lane:
        core, seconds = self._running(), check_timeout(timeout, self.timeout)
        call = AcceptLane(core.lanes, encode_name(name))
        action = f"accepting the lane {name!r} from {peer}"
        await core.run(
            call, core.peers.get(peer), seconds, action, watch_after=_WATCH_LANE_PEER_AFTER
        )
        assert call.lane is not None
        return call.lane

    def on_lane(self, name: str, callback: Callable[[Lane], object] | None) -> None:
        """Calls `callback(lane)` for each lane of this name, including those already waiting."""
        if callback is not None and (not callable(callback) or iscoroutinefunction(callback)):
            raise TypeError(f"a lane callback is a plain function or None, not {brief(callback)}")
        self._core.lanes.set_callback(encode_name(name), callback)

    def _running(self) -> RouterCore:
        if self._core.why_unusable is not None:
            raise TransportError(f"the router {self._core.why_unusable}")
        if asyncio.get_running_loop() is not self._core.resources.loop:
            raise TransportError(
                "the router runs on another event loop. Use asyncio.run_coroutine_threadsafe."
            )
        return self._core


def _check_function(function: object, expected: str) -> None:
    if function is not None and not callable(function):
        raise TypeError(f"{expected} or None, not {brief(function)}")


class RouterStats(NamedTuple):
    # The bytes sent to and received from each peer.
    traffic: dict[str, tuple[int, int]]
    failed_dials: int
    started_at: float
    # The resumes and the bad records, for each peer that has had any.
    link_faults: dict[str, tuple[int, int]]


async def open_resumable_lane(
    router: Router, peer: str, name: str, *, rings: bool = False, timeout: float
) -> Lane:
    """Opens a lane that is checked and resumed like messages. Its bytes go through `.link`."""
    purpose = Purpose(Kind.COLLECTIVE, encode_name(name), rings)
    return await router._open_lane(peer, name, purpose, timeout)


async def raise_for_other_release(router: Router, addresses: Collection[str]) -> None:
    """Waits, and raises HandshakeError if one of `addresses` dials with another release."""
    await router._core.listener.raise_for_other_release(addresses)


def peers_of(router: Router) -> PeerTable:
    """The router's peers and its mailbox, for posting transfers from any thread."""
    return router._core.peers


def is_encrypted(router: Router) -> bool:
    return router._handshaker.tls is not None


def link_timeout_of(router: Router) -> float:
    return router._handshaker.times.timeout


def link_fault_hooks(router: Router) -> list[Callable[[int, int], None]]:
    """The list of functions that the router's loop calls with new resumes and bad records."""
    return router._core.links.fault_hooks


def close_hooks(router: Router) -> list[Callable[[float], Awaitable[None]]]:
    """The list of functions that `close` first awaits with its timeout, newest first.

    They are for users of its lanes on other threads, which must stop before the lanes close.
    """
    return router._close_hooks


def stats_of(router: Router) -> RouterStats:
    """What the router has counted so far. Any thread may ask."""
    core = router._core
    faults = core.links.faults.copy()
    return RouterStats(core.peers.traffic(), core.dialler.retries, core.started_at, faults)


def _after_fork() -> None:
    """Drops the child's copies of all sockets, which would hide its parent's death from peers."""
    for router in _started:
        router.abandon_after_fork()


os.register_at_fork(after_in_child=_after_fork)
