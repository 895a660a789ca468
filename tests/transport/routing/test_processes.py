"""Peers that are killed, frozen, forked or cut off, as real processes."""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from kungfu.transport import Kind, PeerGoneError, TransportTimeoutError
from support import ROOT, require, require_program, require_root
from support.namespaces import bridged_hosts
from support.routers import on_each_loop, on_uvloop, only, reserved_address, until

PEER = """
import asyncio, json, os, sys, uvloop
from kungfu.transport import *
address, parent, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
options["secret"] = b"test"
if "tls" in options:
    options["tls"] = TLS(*options["tls"])

async def main():
    async with Router(address, **options) as router:
{}

uvloop.run(main())
"""


@contextlib.contextmanager
def peer_process(routers, parent, body, address=None, **popen):
    """Runs `body` with a `router` of its own. Yields the process and the router's address."""
    options = {key: value for key, value in routers.options.items() if key != "secret"}
    if "tls" in options:
        options["tls"] = [str(path) for path in vars(options["tls"]).values()]
    script = PEER.format(body)
    with reserved_address(routers.next_host()) as free:
        address = address or free
        command = [sys.executable, "-c", script, address, parent.address, json.dumps(options)]
        with subprocess.Popen(command, **popen) as process:
            try:
                yield process, address
            finally:
                process.kill()


def allocated_bytes():
    """What malloc has given out. The resident size would also count its free lists."""

    class Counts(ctypes.Structure):
        _fields_ = [("all", ctypes.c_size_t * 10)]

    counts = ctypes.CFUNCTYPE(Counts)(("mallinfo2", ctypes.CDLL(None)))().all
    return counts[4] + counts[7]


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


@on_each_loop
@pytest.mark.slow
async def test_a_late_then_frozen_then_killed_peer(routers):
    router = await routers.start(link_timeout=0.1)
    body = """
        await router.send(parent, "x", await router.recv(parent, "x"))
        await router.recv(parent, "go")
        await router.send(parent, "x", b"last words")
        asyncio.ensure_future(router.send(parent, "cut off", bytes(64 << 20)))
        await asyncio.sleep(0)
        await router.send(parent, "ready", b"")
        await asyncio.sleep(100)
    """
    with peer_process(routers, router, body) as (process, peer):
        await router.send(peer, "x", b"echo")
        assert await router.recv(peer, "x") == b"echo"

        freeze(process)
        with pytest.raises(TransportTimeoutError, match="has not answered"):
            await router.open_lane(peer, "x", timeout=0.2)
        slow = asyncio.gather(router.ping(peer), router.open_lane(peer, "x", rings=True))
        await asyncio.sleep(0.3)
        assert not slow.done()
        process.send_signal(signal.SIGCONT)
        await slow

        await router.send(peer, "go", b"")
        await router.recv(peer, "ready")
        freeze(process)
        calls = [
            router.recv(peer, "cut off"),
            router.recv(peer, "never"),
            router.accept_lane(peer, "never"),
            router.ping(peer),
            *(router.send(peer, "unread", bytes(200_000)) for _ in range(30)),
        ]
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.05)
        process.kill()
        outcomes = await outcomes
        for outcome in [*outcomes[:4], outcomes[-1]]:
            assert isinstance(outcome, PeerGoneError)
            assert outcome.peer == peer
            assert "without a goodbye" in str(outcome)
        assert await router.recv(peer, "x") == b"last words"


@only("tcp", "shm")
@on_uvloop
@on_each_loop
async def test_a_killed_server_fails_its_calls_and_its_successor_takes_the_next(routers):
    client, events = await routers.start(), []
    client.on_peer(lambda peer, event: events.append(event))
    body = """
        router.serve("pid", lambda peer, data: os.getpid())
        router.serve("die", lambda peer, data: os.kill(os.getpid(), 9))
        print(flush=True)
        await asyncio.sleep(100)
    """
    with reserved_address(routers.next_host()) as address:
        for _ in range(2):
            with peer_process(routers, client, body, address, stdout=subprocess.PIPE) as (
                server,
                _,
            ):
                server.stdout.readline()
                assert await client.call(address, "pid") == server.pid
                for name in ("die", "pid"):
                    with pytest.raises(PeerGoneError, match="without a goodbye"):
                        await client.call(address, name)
    assert events == ["joined", "lost"] * 2


@only("tcp", "shm")
@on_uvloop
@on_each_loop
async def test_a_frozen_client_holds_up_nobody_and_costs_little(routers):
    server, ran, cancelled = await routers.start(), [], asyncio.Event()

    async def waits(peer, data):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    server.serve("wait", waits)
    server.serve("large", lambda peer, data: ran.append(peer) or bytes(16 << 20))
    body = """
        await router.send(parent, "ready", b"")
        await router.recv(parent, "go")
        calls = [router.call(parent, "wait", timeout=0.5)]
        calls += [router.call(parent, "large") for _ in range(20)]
        calls = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
        os.kill(os.getpid(), 19)
        _, *replies = await calls
        await router.send(parent, "total", b"%d" % sum(map(len, replies)))
    """
    with peer_process(routers, server, body) as (process, peer):
        await server.recv(peer, "ready")
        await server.send(peer, "go", b"")
        await cancelled.wait()  # By the server's own clock.
        assert len(ran) == 4
        assert len(await (await routers.start()).call(server.address, "large")) == 16 << 20
        process.send_signal(signal.SIGCONT)
        assert int(await server.recv(peer, "total")) == 20 * (16 << 20)


@pytest.mark.slow
@only("tcp", "shm")
@on_uvloop
@on_each_loop
async def test_a_thousand_clients_leave_the_server_as_it_was(routers):
    server, events, used = await routers.start(), Counter(), []
    server.serve("x", lambda peer, data: data)
    server.serve("never", lambda peer, data: asyncio.Future())
    server.on_peer(lambda peer, event: events.update([event]))
    body = """
        async def visit(number):
            async with Router(address.rpartition(":")[0] + ":0", **options) as client:
                left_open = asyncio.ensure_future(client.call(parent, "never", bytes(30_000)))
                await client.call(parent, "x", bytes(30_000))
            await asyncio.gather(left_open, return_exceptions=True)
        await router.call(parent, "x")
        for _ in range(2):
            for _ in range(25):
                await asyncio.gather(*map(visit, range(20)))
            await router.call(parent, "half")
    """

    async def measure(peer, data):
        # The last clients' handlers need a few turns to end. That leaves this task and the test's.
        await until(lambda: len(server.peers) == 1 and len(asyncio.all_tasks()) == 2)
        await asyncio.sleep(0)
        gc.collect()
        used.append((len(gc.get_objects()), psutil.Process().num_fds(), allocated_bytes()))

    server.serve("half", measure)
    with peer_process(routers, server, body):
        await until(lambda: events["left"] == 1001)
    assert events == {"joined": 1001, "left": 1001}
    objects, descriptors, size = (after - before for before, after in zip(*used, strict=True))
    # For 500 further clients.
    assert objects < 100 and descriptors == 0 and size < 100_000, used


@pytest.mark.slow
def test_a_wildcard_server_serves_other_hosts_that_give_one_loopback_address():
    script = """
import asyncio, sys
from kungfu.transport import Router

async def serve():
    async with Router("0.0.0.0:7000", timeout=60) as router:
        everyone = asyncio.Barrier(2)
        async def meet(peer, data):
            await everyone.wait()
            return await router.call(peer, "name")
        router.serve("meet", meet)
        left = asyncio.Queue()
        router.on_peer(lambda peer, event: event == "joined" or left.put_nowait(event))
        print(router.address, await left.get(), await left.get())

async def visit(server, name):
    async with Router("127.0.0.1:5000", timeout=60) as router:
        router.serve("name", lambda peer, data: name.encode())
        print((await router.call(server, "meet")).decode())

asyncio.run(visit(*sys.argv[1:]) if sys.argv[1:] else serve())
"""
    with bridged_hosts(3) as hosts, contextlib.ExitStack() as stack:
        address, processes = f"{hosts[0].address}:7000", []
        for host, arguments in zip(hosts, [[], [address, "a"], [address, "b"]], strict=True):
            command = [*host.prefix, sys.executable, "-c", script, *arguments]
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        printed = [process.communicate(timeout=60)[0].decode() for process in processes]
    assert printed == [f"{address} left left\n", "a\n", "b\n"]


@pytest.mark.parametrize("routers", ["shm", "tls"], indirect=True)
@on_each_loop
async def test_a_forked_child_neither_disturbs_its_parent_nor_hides_its_death(routers):
    router = await routers.start()
    body = """
        import gc
        from kungfu.native import lib
        await router.recv(parent, "x")
        lane = await router.open_lane(parent, "x", rings=True)
        waiting = asyncio.ensure_future(router.recv(parent, "after"))
        (verdict, report), (lifeline, held) = os.pipe(), os.pipe()
        if os.fork() == 0:
            good = lib.kf_link_send(lane.link, b"x", 1) < 0
            lane.close()
            await router.close()
            try:
                await router.ping(parent)
                good = False
            except TransportError as error:
                good &= "forked" in str(error)
            gc.collect()
            os.write(report, b"good" if good else b"bad")
            # Outlives the parent, for as long as the test's router is open.
            os.close(held)
            os.read(lifeline, 1)
            async def linger():
                async with Router(address.rpartition(":")[0] + ":0", **options) as own:
                    await own.send(parent, "orphan", b"")
                    await asyncio.wait([asyncio.ensure_future(own.recv(parent, "never"))])
            from concurrent.futures import ThreadPoolExecutor
            ThreadPoolExecutor().submit(asyncio.run, linger()).exception()
            os._exit(0)
        await router.send(parent, "verdict", os.read(verdict, 4))
        await router.send(parent, "echo", await waiting)
        await asyncio.sleep(100)
    """
    with peer_process(routers, router, body) as (process, peer):
        await router.send(peer, "x", b"")
        assert await router.recv(peer, "verdict") == b"good"
        await router.send(peer, "after", b"still here")
        assert await router.recv(peer, "echo") == b"still here"
        await router.ping(peer)
        process.kill()
        with pytest.raises(PeerGoneError):
            await router.recv(peer, "never")
        orphan, _ = await router.recv_any("orphan")
        await router.ping(orphan)


@pytest.mark.parametrize("routers", ["shm"], indirect=True)
@on_each_loop
async def test_a_forked_child_survives_a_turn_that_its_parent_had_scheduled(routers):
    router = await routers.start()
    body = """
        from kungfu.native import address_of, collect_transfers, lib
        from kungfu.transport.routing import peers_of
        await router.recv(parent, "x")
        mailbox, channels = peers_of(router).mailbox, peers_of(router).get(parent).channels
        assert channels
        for channel in channels:
            lib.kf_channel_wake(channel._native)
        if (child := os.fork()) == 0:
            # The child lacks the rings, so a turn that read them would crash.
            router.abandon_after_fork()
            mailbox.collect()
            collect_transfers(address_of(mailbox.native))
            for channel in channels:
                lib.kf_channel_drain(channel._native)
                channel.look()
            os._exit(0)
        await router.send(parent, "status", str(os.waitpid(child, 0)[1]).encode())
    """
    with peer_process(routers, router, body) as (_, peer):
        await router.send(peer, "x", b"")
        assert await router.recv(peer, "status") == b"0"


@pytest.mark.slow
@pytest.mark.parametrize("routers", ["shm", "tls"], indirect=True)
@on_each_loop
async def test_a_peer_may_hold_the_gil_at_every_step_of_a_handshake(routers):
    """Its router has a thread of its own, which gets a few turns between long holds."""
    router = await routers.start(link_timeout=0.05)
    body = """
        import ctypes, threading
        options["link_timeout"] = 0.05
        async def echo():
            async with Router(address.rpartition(":")[0] + ":0", **options) as own:
                await own.send(parent, "dialled", b"")
                await own.send(parent, "echo", await own.recv(parent, "x", kind=Kind.CONTROL))
                await own.accept_lane(parent, "x")
        def stop_before(step):
            def stopped(*arguments, **keywords):
                if next(holds, False):
                    ready.release()
                    held.acquire()
                return step(*arguments, **keywords)
            return stopped
        from kungfu.transport.protocol import Handshake
        holds, ready, held = iter([True] * 18), threading.Semaphore(0), threading.Semaphore(0)
        Handshake.feed, Handshake.write = map(stop_before, (Handshake.feed, Handshake.write))
        thread = threading.Thread(target=uvloop.run, args=(echo(),))
        thread.start()
        while thread.is_alive():
            if ready.acquire(timeout=0.01):
                held.release()
                ctypes.PyDLL(None).usleep(80_000)  # A PyDLL call keeps the GIL.
    """
    with peer_process(routers, router, body):
        peer, _ = await router.recv_any("dialled")
        await router.send(peer, "x", b"slow, not gone", kind=Kind.CONTROL)
        assert await router.recv(peer, "echo") == b"slow, not gone"
        await router.open_lane(peer, "x", rings=True)
        with pytest.raises(PeerGoneError, match="closed its router"):
            await router.recv(peer, "never")


@pytest.mark.slow
def test_a_dark_link_is_noticed_and_a_frozen_peer_is_not():
    require_root()
    require_program("ip")
    unshare = [require_program("unshare"), "--net"]
    require(subprocess.run([*unshare, "true"]).returncode == 0, "network namespaces")
    script = Path(__file__).with_name("dark_link.py")
    result = subprocess.run([*unshare, sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["survived", "recv", "send", "lane"]


def test_the_parameter_server_example_learns_the_true_weights():
    example = ROOT / "examples" / "parameter_server.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    learned = json.loads(output.stdout.splitlines()[-1].partition(":")[2])
    assert learned == pytest.approx([2.0, -3.0, 0.5, 1.0], abs=0.02)
