"""Peers that join, leave, restart and share an address."""

import asyncio
import copy
import pickle

import numpy as np
import pytest

from kungfu.collective import Communicator, PeerLostError
from kungfu.native import lib, post_transfer
from kungfu.transport import Kind, PeerGoneError, Router, split_address
from kungfu.transport.routing import Members, peers_of
from support.routers import (
    on_each_loop,
    on_uvloop,
    only,
    reserved_address,
    turns,
    unclaimed_bytes,
    until,
)


def who(router):
    router.serve("who", lambda peer, data: id(router))
    return router


async def send_and_close(router, peer, data):
    await router.send(peer, "large", data)
    await router.close()


def events_of(router):
    events = []
    router.on_peer(lambda peer, event: events.append((peer, event)))
    return events


def free_unix_name(router):
    """As if it were on another machine, where the next router may give the same address."""
    router._core.listener._sockets[-1].close()


async def cut(router, other):
    """Ends the connections with no goodbye, as an outage past the link timeout does."""
    ours, theirs = peers_of(router).get(other.address), peers_of(other).get(router.address)
    await until(lambda: not ours.is_dialling and len(ours.channels) == len(theirs.channels))
    for channel in list(ours.channels):
        channel.cut()


@on_each_loop
async def test_events_and_the_list_of_peers(routers):
    server, early = await routers.pair()
    await early.call(who(server).address, "who")
    events, slow = events_of(server), []
    server.serve("first", lambda peer, data: events.append((peer, "called")))
    late = await routers.start()
    await late.call(server.address, "first")
    assert server.peers == [early.address, late.address] and late.peers == [server.address]
    assert type(pickle.loads(pickle.dumps(server.peers[0]))) is str
    assert copy.deepcopy(server.peers) == server.peers

    async def in_turn(peer, event):
        await asyncio.sleep(0.05 * (event == "joined"))
        slow.append(event)

    late.on_peer(in_turn)
    await early.close()
    await until(lambda: len(server.peers) == 1)
    await cut(late, server)
    await until(lambda: not server.peers and len(slow) == 2)
    a, b = early.address, late.address
    assert events == [(a, "joined"), (b, "joined"), (b, "called"), (a, "left"), (b, "lost")]
    assert slow == ["joined", "lost"] and early.peers == []


@on_each_loop
async def test_a_client_that_closes_at_any_moment_joins_and_leaves_at_most_once(routers):
    events = events_of(server := who(await routers.start()))
    for moment in range(16):
        client = await routers.start()
        await client.call(server.address, "who")
        await turns(moment)
        await client.close()
        await until(lambda: not server.peers)
    assert [event for _, event in events] == ["joined", "left"] * 16


@on_each_loop
async def test_the_next_call_reaches_a_restarted_server(routers):
    client, server = await routers.pair()
    address = server.address
    for spelling in (address, address.replace("127.0.0.1", "localhost")) * 2:
        began = asyncio.Event()
        server.serve("x", lambda peer, data, began=began: began.set() or asyncio.Future())
        in_flight = asyncio.create_task(client.call(spelling, "x"))
        await began.wait()
        await server.close()
        for call in (in_flight, client.call(spelling, "x"), client.send(spelling, "x", b"")):
            with pytest.raises(PeerGoneError, match="closed its router"):
                await call
        server = who(await routers.start(address))
        assert await client.call(spelling, "who") == id(server)
        # With no call to notice the end.
        await server.close()
        await until(lambda: not client.peers)
        server = await routers.start(address)
        await asyncio.gather(*(client.send(spelling, "x", bytes([n])) for n in range(3)))
        assert [await server.recv(client.address, "x") for _ in range(3)] == [b"\0", b"\1", b"\2"]
    # Closing cannot interrupt a dial's look-up of the name.
    await until(lambda: len(asyncio.all_tasks()) == 1)


@on_each_loop
async def test_a_reply_goes_only_to_the_router_that_asked(routers):
    server, old = await routers.pair()
    await old.send(server.address, "request", b"old")
    await old.close()
    new = await routers.start(old.address)
    await new.send(server.address, "request", b"new")
    (first, a), (second, b) = [await server.recv_any("request") for _ in range(2)]
    assert (a, b) == (b"old", b"new") and first == old.address == second and first != second
    for call in (server.send(first, "reply", a), server.recv(first, "x"), server.call(first, "x")):
        with pytest.raises(PeerGoneError):
            await call
    await server.send(second, "reply", b)
    assert await new.recv(server.address, "reply") == b"new"


@on_each_loop
async def test_after_a_loss_calls_reconnect_and_messages_do_not_skip(routers):
    client, server = await routers.pair()
    events = events_of(who(server))
    await client.send(server.address, "x", b"before")
    assert await server.recv(client.address, "x") == b"before"
    await cut(client, server)
    await until(lambda: not server.peers)
    with pytest.raises(PeerGoneError, match="messages may be missing"):
        await client.send(server.address, "x", b"after")
    assert await client.call(server.address, "who") == id(server)
    await client.ping(server.address)
    for call in (client.send(server.address, "x", b""), server.recv(client.address, "x")):
        with pytest.raises(PeerGoneError, match="messages may be missing"):
            await call
    assert [event for _, event in events] == ["joined", "lost", "joined"]


@only("shm")
@on_each_loop
async def test_a_peer_that_was_marked_lost_is_replaced_only_by_another_router(routers):
    client, server = await routers.pair()
    await client.call(who(server).address, "who")
    client.mark_lost(server.address, "it hangs")
    await until(lambda: not client.peers)
    for _ in range(300):  # More than the departures that are remembered.
        with pytest.raises(PeerGoneError, match="it hangs"):
            await client.call(server.address, "who")
    await server.close()
    again = who(await routers.start(server.address))
    assert await client.call(server.address, "who") == id(again)


@only("tcp", "shm")
@on_each_loop
async def test_a_lost_member_stays_lost(routers):
    a, b = await routers.pair()
    addresses = [a.address, b.address]
    ours, theirs = await asyncio.gather(*(Communicator.connect(r, addresses) for r in (a, b)))
    a.mark_lost(b.address, "it was killed")
    await theirs.close()
    await b.close()
    again = await routers.start(b.address)
    await again.call(who(a).address, "who")
    for call in (ours.send(np.ones(1), 1, timeout=5), ours.recv(1, timeout=5)):
        with pytest.raises(PeerLostError):
            await call
    await ours.close()
    ours, theirs = await asyncio.gather(*(Communicator.connect(r, addresses) for r in (a, again)))
    await ours.send(np.arange(2), 1)
    assert (await theirs.recv(0)).tolist() == [0, 1]
    await asyncio.gather(ours.close(), theirs.close())


@only("shm")
@on_uvloop
@on_each_loop
async def test_a_rebuilt_group_waits_for_a_restarted_member_that_is_slow_to_answer(routers):
    a, b = await routers.pair()
    await a.ping(b.address)
    a.mark_lost(b.address, "it was killed")
    await b.close()
    members = Members(peers_of(a), [a.address, b.address])
    send = post_transfer(members.get(1).handle, lib.KF_SENDS | lib.KF_CONTROL, b"x", b"hi", b"")
    await asyncio.sleep(0.3)
    again = await routers.start(b.address)
    assert await again.recv(a.address, "x", kind=Kind.CONTROL) == b"hi" and send.sent == 2


@only("shm")
@on_each_loop
async def test_messages_are_found_by_an_alias_across_a_restart(routers):
    client, server = await routers.pair()
    alias = server.address.replace("127.0.0.1", "localhost")
    await client.ping(alias)
    await server.send(client.address, "x", b"first")
    await server.close()
    await until(lambda: not client.peers)
    with pytest.raises(PeerGoneError):
        await client.send(alias, "x", b"")
    assert await client.recv(alias, "x") == b"first"
    await (await routers.start(server.address)).send(client.address, "x", b"second")
    assert await client.recv(alias, "x") == b"second"


@only("tcp")
@on_each_loop
async def test_servers_that_give_one_address_are_told_apart(routers):
    client, servers = await routers.start(), {}
    with reserved_address("127.0.0.9") as claimed:
        for host in ("127.0.0.2", "127.0.0.3"):
            with reserved_address(host) as address:
                servers[address] = who(await routers.start(address, advertise=claimed))
            free_unix_name(servers[address])
        await client.open_lane(next(iter(servers)), "x")
        for address, server in reversed(servers.items()):
            assert await client.call(address, "who") == id(server)


@only("tcp")
@on_each_loop
async def test_clients_that_give_one_address_are_told_apart(routers):
    """As do those with the default address on different machines."""
    server, seen = await routers.start(), {}
    server.serve("x", lambda peer, data: seen.setdefault(peer, data))
    with reserved_address("127.0.0.9") as claimed:
        clients = [await routers.start(advertise=claimed)]
        free_unix_name(clients[0])
        clients.append(await routers.start(advertise=claimed))
        for number, client in [*enumerate(clients)] * 2:
            assert await who(client).call(server.address, "x", number) == number
        assert server.peers == [claimed, claimed]
        assert [await server.call(peer, "who") for peer in seen] == [id(c) for c in clients]
        await clients[1].close()
        assert await clients[0].call(server.address, "x", 5) == 0


@only("shm")
@on_each_loop
async def test_a_wildcard_server_is_reached_at_any_of_its_addresses(routers):
    server = who(await routers.start("0.0.0.0:0"))
    host, port = split_address(server.address)
    assert host != "0.0.0.0"
    for own, dialled in [("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.3")]:
        client = await routers.start(f"{own}:0")
        assert await client.call(f"{dialled}:{port}", "who") == id(server)
        assert await client.ping(f"{dialled}:{port}") > 0
        # Further connections go where the first did, and not to the address that it gives.
        streams = [each.stream for each in peers_of(client).get(client.peers[0]).channels]
        assert all(s.is_local if own == dialled else s.endpoint[1][0] == dialled for s in streams)
    with pytest.raises(ValueError, match="cannot dial advertise="):
        Router("0.0.0.0:0", advertise="0.0.0.0")


@only("tcp", "shm")
@on_uvloop
@on_each_loop
async def test_what_departed_peers_leave_is_bounded_and_its_dropping_is_told(routers, caplog):
    server, clients = await routers.start(), []
    for number in range(30):
        clients.append(client := await routers.start())
        for _ in range(12):
            await client.send(server.address, "x", bytes([number]) * (256 << 10))
        await client.close()
        await until(lambda: not server.peers)
    assert 60 << 20 < unclaimed_bytes(server) <= 64 << 20
    warnings = [r.getMessage() for r in caplog.records if "dropped" in r.getMessage()]
    assert len(warnings) == 9 and warnings[0].startswith(
        f"12 unclaimed messages of {clients[0].address}"
    )
    for call in (server.recv(clients[0].address, "x"), server.recv_any("x")):
        with pytest.raises(PeerGoneError, match=r"'x' of .* were dropped"):
            await call
    # One that a receive has claimed does not count.
    sender = await routers.start()
    sending = asyncio.create_task(send_and_close(sender, server.address, bytes(70 << 20)))
    assert len((await server.recv_any("large"))[1]) == 70 << 20
    await sending
    kept = [(await server.recv_any("x"))[1][0] for _ in range(21 * 12)]
    assert kept == [number for number in range(9, 30) for _ in range(12)]
    await until(lambda: not peers_of(server).leftovers.peers)


@only("tcp")
async def test_all_that_a_long_link_lets_a_peer_send_outlives_it(routers, monkeypatch):
    monkeypatch.setattr("kungfu.transport.connections._link.round_trip_of", lambda _: 0.1)
    server, client = await routers.start(), await routers.start()
    # The answer comes behind the grant of more credit.
    await client.send(server.address, "hello", b"")
    await server.send((await server.recv_any("hello"))[0], "hello", b"")
    await client.recv(server.address, "hello")
    for number in range(20):
        await client.send(server.address, "x", bytes([number]) * (4 << 20), timeout=10)
    await client.close()
    await until(lambda: not server.peers)
    assert [(await server.recv_any("x"))[1][-1] for _ in range(20)] == list(range(20))
