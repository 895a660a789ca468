import asyncio
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from kungfu.transport import (
    TransportError,
    TransportTimeoutError,
    host_of,
    join_address,
    split_address,
)
from support import require, require_program
from support.namespaces import bridged_hosts
from support.routers import on_each_loop, reserved_address

on_one_host = pytest.mark.parametrize("routers", ["shm"], indirect=True)


@pytest.fixture
def ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        require(False, "the IPv6 loopback address")


@pytest.fixture
def names(monkeypatch):
    """Replaces the resolver: `node.test` is ::1 and then 127.0.0.1, and nothing else resolves."""

    def getaddrinfo(host, port, family, *_):
        if host != "node.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        entries = [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("::1", port, 0, 0)),
            (socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)),
        ]
        return [entry for entry in entries if family in (socket.AF_UNSPEC, entry[0])]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


async def exchange(a, b):
    """Returns whether the two are neighbours."""
    for sender, receiver in [(a, b), (b, a)]:
        await sender.send(receiver.address, "x", b"hello")
        assert await receiver.recv_any("x") == (sender.address, b"hello")
    return (await a.open_lane(b.address, "x")).is_local


def test_addresses_split_and_join():
    for address, parts in [
        ("a.b:0", ("a.b", 0)),
        ("[fe80::1%eth0]:65535", ("fe80::1%eth0", 65535)),
    ]:
        assert split_address(address) == parts
        assert join_address(*parts) == address
    assert join_address("[::1]", 5) == "[::1]:5"
    assert host_of("[0:0::1]:5") == "::1"
    assert host_of("Node:5") == "node"
    for bad in ["", "host", ":5", "host:", "::1:5", "[::1]", "h:65536", "h:-1", "h:٥", "tcp://h:5"]:  # noqa: RUF001
        with pytest.raises(ValueError, match="is not an address"):
            split_address(bad)
    with pytest.raises(TypeError, match="is a string"):
        split_address(("host", 5))


@on_one_host
@on_each_loop
async def test_only_the_given_address_is_bound_and_numbers_start_no_thread(routers, monkeypatch):
    monkeypatch.delattr(threading.Thread, "start")
    a, b = await routers.start("127.0.0.2:0"), await routers.start("127.0.0.3:0")
    listening = {tuple(c.laddr) for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    for host, port in (split_address(a.address), split_address(b.address)):
        assert (host, port) in listening
    assert not await exchange(a, b)
    with pytest.raises(TransportError, match=f"Port {split_address(a.address)[1]} is taken"):
        await routers.start(a.address)
    with pytest.raises(TransportError, match="already goes by"):
        await routers.start(advertise=a.address)


@on_one_host
@on_each_loop
async def test_ipv6_alone_and_with_ipv4(routers, ipv6):
    a, b = await routers.start("[::1]:0"), await routers.start("[0::1]:0")
    assert b.address.startswith("[::1]:")
    assert await exchange(a, b)
    assert not await exchange(a, await routers.start("127.0.0.1:0"))


@on_one_host
@on_each_loop
async def test_each_address_of_a_name_is_tried(routers, names, ipv6):
    named = await routers.start("node.test:0", family=socket.AF_INET)
    assert named.address.startswith("node.test:")
    assert not await exchange(await routers.start("127.0.0.2:0"), named)
    forced = await routers.start("[::1]:0", family=socket.AF_INET6)
    with pytest.raises(TransportTimeoutError, match=r"failed at \[::1\]:\d+ \([^,]*$"):
        await forced.ping(named.address, timeout=0.3)
    with pytest.raises(ValueError, match="AF_INET6"):
        await forced.ping(f"127.0.0.1:{split_address(named.address)[1]}")


@on_one_host
@on_each_loop
async def test_an_unknown_name_is_reported(routers, names):
    with pytest.raises(TransportError, match=r"absent\.test does not resolve"):
        await routers.start("absent.test:0")
    router = await routers.start()
    with pytest.raises(TransportTimeoutError, match=r"absent\.test does not resolve"):
        await router.ping("absent.test:1", timeout=0.3)
    await router.close()
    for thread in threading.enumerate():
        if thread.name == "kungfu-resolver":
            thread.join()


@on_one_host
@on_each_loop
async def test_another_spelling_reaches_the_same_peer(routers, names):
    a, b = await routers.pair()
    alias = f"node.test:{split_address(b.address)[1]}"
    await b.send(a.address, "x", b"early")
    sends = asyncio.gather(*(a.send(alias, "x", bytes([number])) for number in range(5)))
    assert await a.recv(alias, "x") == b"early"
    await sends
    await a.send(b.address, "x", b"\5")
    assert [(await b.recv(a.address, "x"))[0] for _ in range(6)] == list(range(6))


@on_one_host
@on_each_loop
async def test_a_client_that_cannot_be_dialled_gets_its_answer(routers):
    server = await routers.start("127.0.0.2:0")
    with reserved_address("127.0.0.3") as unreachable:
        client = await routers.start(advertise=unreachable)
        assert client.address == unreachable
        await exchange(client, server)
    for advertise, host in [("node.test", "node.test"), ("::1", "::1"), ("[::1]:0", "::1")]:
        address = (await routers.start(advertise=advertise)).address
        assert split_address(address)[0] == host
        assert split_address(address)[1] != 0


@on_one_host
@on_each_loop
async def test_neighbours_use_tcp_when_the_unix_socket_is_out_of_reach(routers, monkeypatch):
    bind = socket.socket.bind

    def bind_only_tcp(sock, address):
        if sock.family == socket.AF_UNIX:
            raise PermissionError("as in a sandbox")
        bind(sock, address)

    monkeypatch.setattr(socket.socket, "bind", bind_only_tcp)
    assert not await exchange(*await routers.pair())


@pytest.mark.parametrize("binds_anything", [0, 1])
def test_exactly_the_addresses_of_this_machines_interfaces_are_local(binds_anything):
    own = ["10.0.0.1", "10.0.0.7", "fd00::1", "fe80::1%eth0", "127.0.0.5", "::1"]
    foreign = ["10.0.0.9", "fd00::9", "0.0.0.0", "::"]
    script = f"""
from pathlib import Path
from kungfu.transport.addresses import is_local
for family in ("ipv4", "ipv6"):
    Path("/proc/sys/net", family, "ip_nonlocal_bind").write_text("{binds_anything}")
print(*filter(is_local, {own + foreign}))
"""
    with bridged_hosts(1) as [host]:
        for address in (["10.0.0.7/24"], ["fd00::1/64", "nodad"], ["fe80::1/64", "nodad"]):
            add = [require_program("ip"), "address", "add", "dev", "eth0", *address]
            subprocess.run([*host.prefix, *add], check=True)
        output = subprocess.check_output([*host.prefix, sys.executable, "-P", "-c", script])
    assert output.decode().split() == own
