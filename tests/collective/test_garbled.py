"""A member that has proved the secret sends a garbled ballot to a real rank."""

import struct

import numpy as np
import pytest

import kungfu as kf
from kungfu.collective.operations import all_reduce
from kungfu.native import ffi, lib
from support.forking import fork_ranks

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


@pytest.mark.parametrize("hosts", [[0, 1, 2], [0, 0]], ids=["on a lane", "on the board"])
def test_the_rank_raises(hosts):
    fork_ranks(rank_0_garbles, hosts)


def rank_0_garbles():
    x, on_lane = np.ones(1), kf.size() == 3
    for number in range(6 if on_lane else 4):
        group = kf.new_group(range(kf.size()))
        engine = group._engine
        if kf.rank() == 0:
            request = next(all_reduce(engine.layout, x))
            ballot = ballots(1, engine.compiler.program(request.signature).native.digest)[number]
        if on_lane:
            group.barrier(name="connected")
        if kf.rank() == 0 and on_lane:
            poked = bytes(HEADER.size) + ballot
            assert engine.lanes._lanes[1].socket.send(poked) == len(poked)
        elif kf.rank() == 0:
            second_slot = (
                ffi.cast("char *", engine._setup["board"]) + lib.kf_board_bytes(1) // 2 + 64
            )
            ffi.memmove(second_slot + 8, ballot, len(ballot))
            ffi.cast("uint64_t *", second_slot)[0] = 1
        kf.barrier()
        if kf.rank() == 1:
            with pytest.raises(kf.KungFuError, match="rank 1 got a garbled message"):
                group.all_reduce(x)
        kf.barrier()
        group.close()
