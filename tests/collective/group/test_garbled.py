"""A member that has proved the secret sends a garbled ballot to a real rank."""

import struct

import numpy as np
import pytest

from kungfu.collective.engine import Task
from kungfu.collective.group import GroupCore, GroupOptions
from kungfu.collective.operations import all_reduce, barrier
from kungfu.native import Arena, KungFuError, ffi, lib
from support.groups import each, routers

X = np.ones(1)
HEADER, ENTRY = struct.Struct("=QQII"), struct.Struct("=QQIIii")


def ballots(key, digest):
    """For a group's call of that key, an all-reduce of 8 bytes."""
    entry = ENTRY.pack(key, digest, 0, 0, 0, -1)
    return [
        HEADER.pack(key, digest, 8, 2**31),
        HEADER.pack(key, digest, 2**31, 1),
        HEADER.pack(key, digest, 8, 0) + bytes(8),
        HEADER.pack(key, digest, 8, 1) + bytes(8) + ENTRY.pack(key, digest, 0, 0, 7, 7),
        # Only a rank that adopts another's ballot could take these for a result.
        HEADER.pack(key, digest, 0, 1) + entry,
        HEADER.pack(key + 1, digest, 8, 1) + bytes(8) + entry,
    ]


async def connect(members):
    addresses = [router.address for router in members]
    options = GroupOptions("AUTO", None, Arena(), timeout=30, join_timeout=30, stall_warning=30)
    return await each(members, lambda router: GroupCore.connect(router, addresses, "w", options))


def run(core, operation, *arguments, **options):
    return Task(core.engine, operation(core.layout, *arguments, **options)).run_on_loop()


def garbled_ballot(core, number):
    request = next(all_reduce(core.layout, X))
    return ballots(1, core.engine.compiler.program(request.signature).native.digest)[number]


async def expect_rank_1_to_raise(cores):
    with pytest.raises(KungFuError, match="rank 1 got a garbled message"):
        await run(cores[1], all_reduce, X)
    await each(cores, lambda core: core.close(None))


@pytest.mark.parametrize("number", range(6))
async def test_on_a_lane(number):
    async with routers([0, 1, 2]) as members:
        cores = await connect(members)
        await each(cores, lambda core: run(core, barrier, name="connected"))
        poked = bytes(HEADER.size) + garbled_ballot(cores[0], number)
        assert lib.kf_link_send(cores[0].engine.lanes.by_rank[1].link, poked, len(poked)) == len(
            poked
        )
        await expect_rank_1_to_raise(cores)


@pytest.mark.parametrize("number", range(4))
async def test_on_the_board(number):
    async with routers([0, 0]) as members:
        cores = await connect(members)
        ballot, board = garbled_ballot(cores[0], number), cores[0].board.mapping.pointer
        second_slot = ffi.cast("char *", board) + lib.kf_board_bytes(1) // 2 + 64
        ffi.memmove(second_slot + 8, ballot, len(ballot))
        ffi.cast("uint64_t *", second_slot)[0] = 1
        await expect_rank_1_to_raise(cores)
