"""Fuzz targets in which a member on loopback proves the secret, and then sends the input."""

import asyncio
import gc
import socket
from contextlib import suppress

import msgpack
import numpy as np

from kungfu.cluster.stores import StoreServer, open_store, seal
from kungfu.native import KungFuError, lib, post_transfer
from support.fuzz_formats import spell_note
from support.groups import each, group
from support.routers import until
from support.services import shake_hands_as_store

_SECONDS = 0.05


def _on_a_loop(work):
    """Nothing may reach the loop's handler of uncaught exceptions."""

    async def watched(data):
        uncaught = []
        asyncio.get_running_loop().set_exception_handler(lambda _, what: uncaught.append(what))
        await work(data)
        gc.collect(1)
        assert not uncaught, uncaught

    return lambda data: asyncio.run(watched(data))


@_on_a_loop
async def feed_membership(data):
    async with group((0, 1)) as (victim, member):
        member._core.engine.membership._connections[0].send(data)
        await asyncio.sleep(0.002)
        members_part = asyncio.create_task(member.all_reduce(1))
        with suppress(KungFuError):
            assert await victim.all_reduce(1) == 2
        await each([victim, member], lambda comm: comm.close(timeout=_SECONDS))
        with suppress(KungFuError):
            assert await members_part == 2


@_on_a_loop
async def feed_saved_arrays(data):
    """As a question to an owner, which must go on answering. Then as the note of a reply."""
    async with group((0, 1)) as (victim, member):
        await victim.save("x", np.arange(3))
        routes = member._core.peer_calls._routes
        peer, prefix = routes.members.get(0).handle, routes.prefix.encode()
        sends, rank = lib.KF_SENDS | lib.KF_UNATTENDED, (1).to_bytes(4)
        # The save took the number 0, so the victim's first request has 1.
        forged = [
            post_transfer(peer, sends | lib.KF_CONTROL, prefix + b"?", rank + data, b""),
            post_transfer(peer, sends | lib.KF_PEER_TO_PEER, prefix + b"!1", bytes(8), data),
        ]
        await until(lambda: all(send.state != lib.KF_WAITING for send in forged))
        # An unknown dtype, or an impossible size, raises as it would in NumPy.
        with suppress(KungFuError, TypeError, ValueError, MemoryError):
            await victim.request(1, "x", timeout=_SECONDS)
        assert (await victim.request(0, "x")).tolist() == [0, 1, 2]


@_on_a_loop
async def feed_store(data):
    def send():
        with open_store(server.url, job_id="job", secret=b"secret", timeout=60) as store:
            store.set("key", b"value")
        with socket.create_connection(("127.0.0.1", server.port), 60) as member:
            shake_hands_as_store(member, "job", b"secret", is_client=True)
            member.sendall(seal(data))
            member.shutdown(socket.SHUT_WR)
            member.settimeout(_SECONDS)
            with suppress(TimeoutError):
                member.recv(1 << 16)
        with open_store(server.url, job_id="job", secret=b"secret", timeout=60) as store:
            store.set("key", b"again")
            assert store.get("key") == b"again"

    server = StoreServer("127.0.0.1", 0, job_id="job", secret=b"secret")
    await server.start()
    try:
        await asyncio.to_thread(send)
    finally:
        await server.close()


def _packed(*messages):
    return [msgpack.packb(message) for message in messages]


TARGETS = {
    "membership": (
        feed_membership,
        _packed(
            [1, "timed out", 1, 0, "text", [0], False], [2, 1, 1], [3, 1, 1, 1], [4, 1, 0, 1, [5]]
        ),
    ),
    "saved_arrays": (
        feed_saved_arrays,
        [
            *_packed([0, "x", None]),
            spell_note(b"float32", 4, [2]),
            spell_note(b"uint8", 1, [8], text=b"why", sort=2),
        ],
    ),
    "store": (
        feed_store,
        _packed([0, "get", ["key"]], [1, "swap", "key", None, b"x"], [2, "wait", {"k": b""}, 0.0]),
    ),
}
