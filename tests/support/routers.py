"""Routers for tests: on every kind of link and loop, with a check that they leave nothing."""

import asyncio
import contextlib
import functools
import inspect
import os
import socket
import threading
from pathlib import Path

import pytest
import trustme
import uvloop

from kungfu.native import lib
from kungfu.transport import TLS, Router
from kungfu.transport.routing import peers_of

LINKS = ["tcp", "unix", "shm", "encrypted"]  # And "tls", with certificates, where a test asks.
LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


def make_tls(folder, name="job", *, signer=None, trusted=None, **options):
    signer = signer or trustme.CA()
    issued = signer.issue_cert("member.invalid", **options)
    tls = TLS(*(folder / f"{name}-{role}.pem" for role in ("certificate", "key", "authority")))
    issued.cert_chain_pems[0].write_to_path(tls.certificate)
    issued.private_key_pem.write_to_path(tls.key)
    (trusted or signer).cert_pem.write_to_path(tls.authority)
    return tls


@contextlib.contextmanager
def reserved_address(host="127.0.0.1"):
    """An address that refuses connections, and that only a router of this test can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield f"{host}:{holder.getsockname()[1]}"


on_uvloop = pytest.mark.parametrize("loop_factory", ["uvloop"], indirect=True)


def only(*links):
    return pytest.mark.parametrize("routers", links, indirect=True)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def unclaimed_bytes(router):
    return sum(lib.kf_peer_look(p.native).held_bytes for p in peers_of(router).by_number.values())


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def held():
    """Everything that a closed router must have given back."""
    descriptors = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The listing's own.
            descriptors.add((path.name, os.readlink(path)))
    maps = Path("/proc/self/maps").read_text().splitlines()
    mappings = [line for line in maps if "memfd:kungfu" in line]
    return {*descriptors, *mappings, *threading.enumerate(), *asyncio.all_tasks()}


class Routers:
    """Starts routers that reach one another over one kind of link."""

    def __init__(self, link, tls):
        self.link, self.started = link, []
        self.options = {"secret": b"test", "timeout": 30, "shared_memory": link != "unix"}
        if link == "tls":
            self.options["tls"] = tls
        if link == "encrypted":
            self.options["encrypt"] = True

    def next_host(self):
        return "127.0.0.1" if self.link in ("unix", "shm") else f"127.0.0.{len(self.started) + 1}"

    async def start(self, address=None, **options):
        router = Router(address or f"{self.next_host()}:0", **self.options | options)
        self.started.append(router)
        await router.start()
        return router

    async def pair(self, **options):
        return await self.start(**options), await self.start(**options)


def on_each_loop(test):
    """Runs an async test that takes `routers` on both loops, and fails it if anything leaks."""

    async def checked(arguments):
        loop, unhandled = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: unhandled.append(context))
        await asyncio.sleep(0)
        before = held()
        try:
            await test(**arguments)
        finally:
            for router in arguments["routers"].started:
                await router.close(timeout=5)
        leaked = held() - before
        assert not leaked, leaked
        assert not unhandled, unhandled

    @functools.wraps(test)
    def run(loop_factory, **arguments):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(checked(arguments))

    own = inspect.signature(test).parameters
    extra = inspect.Parameter("loop_factory", inspect.Parameter.KEYWORD_ONLY)
    run.__signature__ = inspect.Signature([*own.values(), extra])
    del run.__wrapped__
    return run
