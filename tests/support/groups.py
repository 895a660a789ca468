"""Whole groups on the test's own loop, one router for each rank."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from kungfu.collective import Communicator
from kungfu.transport import Router


@asynccontextmanager
async def routers(hosts, **options):
    """`hosts` gives each rank's host number."""
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(
                Router(f"127.0.0.{host + 1}:0", secret=b"test", **{"timeout": 60, **options})
            )
            for host in hosts
        ]


async def connect_all(members, **options):
    addresses = [router.address for router in members]
    return await each(members, lambda router: Communicator.connect(router, addresses, **options))


@asynccontextmanager
async def group(hosts, *, shared_memory=True, **options):
    async with routers(hosts, shared_memory=shared_memory) as members:
        comms = await connect_all(members, **options)
        try:
            yield comms
        finally:
            await each(comms, lambda comm: comm.close())


async def each(members, call):
    return await asyncio.gather(*map(call, members))


async def outcomes(members, call):
    return await asyncio.gather(*map(call, members), return_exceptions=True)
