"""Leaving, deadlines, and what a closed group leaves behind."""

import asyncio
import errno
import gc
import os
import socket
from pathlib import Path

import numpy as np
import pytest

from kungfu.collective import CollectiveTimeoutError, Communicator, PeerLostError
from kungfu.collective.membership import share_board
from kungfu.native import KungFuError, SharedMapping, lib
from support.groups import connect_all, each, group, outcomes, routers
from support.reference import assert_same, reduced, values

LAYOUTS = [(0, 0, 0), (0, 1, 2), (0, 0, 1, 1, 2, 2, 3)]


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
@pytest.mark.parametrize("strategy", ["AUTO", "BINARY_TREE"])
async def test_only_calls_that_the_leaver_never_completed_raise(hosts, strategy):
    x = values(0, 1_000_000)

    async def work(comm):
        assert_same(await comm.broadcast(x, root=1), x)
        try:
            if comm.rank != 1:
                await comm.barrier()
        finally:
            await comm.close()

    async with group(hosts, strategy=strategy) as comms:
        errors = await outcomes(comms, work)
    assert errors.pop(1) is None
    for error in errors:
        # Not the ranks that left because of it.
        assert isinstance(error, PeerLostError), error
        assert error.ranks == (1,)
        assert "rank 1 left without making it" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", [None, "loss"])
async def test_one_warning_and_then_a_timeout_name_the_missing_rank(hosts, name, caplog):
    async with group(hosts, stall_warning=1, timeout=2.5) as comms:
        present = comms[:-1]
        calls = [c.all_reduce(1, name=name and f"{name} {i}") for i in range(300) for c in present]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        errors += await outcomes(comms[-1:], lambda c: c.all_reduce(1, name=name))
    missing = len(hosts) - 1
    for error in errors:
        assert isinstance(error, CollectiveTimeoutError)
        assert error.ranks == (missing,)
    assert len(caplog.messages) == len(present)
    for message in caplog.messages:
        assert f"has waited 1 s for rank {missing}, which" in message
        assert ('all_reduce "loss ' if name else "all_reduce") in message


async def test_a_rank_that_connects_late_is_waited_for_and_one_that_never_does_is_named():
    async with routers((0, 0, 1)) as members:
        addresses = [router.address for router in members]

        async def connect(router):
            await asyncio.sleep(0.3 * addresses.index(router.address))
            return await Communicator.connect(router, addresses)

        comms = await each(members, connect)
        await each(comms, lambda c: c.close())
        errors = await outcomes(
            members[:2], lambda r: Communicator.connect(r, addresses, name="b", join_timeout=0.5)
        )
        assert all("rank 2" in str(error) for error in errors), errors
        comms = await connect_all(members, name="b")
        assert await each(comms, lambda c: c.all_reduce(1)) == [3] * 3


async def test_closing_a_router_leaves_its_groups_first():
    x = np.ones(3_000_000)
    for delay in (0, 0.001, 0.003):
        async with routers((0, 0)) as members:
            comms = await connect_all(members, strategy="RING")
            running = [asyncio.ensure_future(comm.all_reduce(x)) for comm in comms]
            await asyncio.sleep(delay)
            await members[0].close()
            assert all((total == 2).all() for total in await asyncio.gather(*running))
            with pytest.raises(PeerLostError, match="rank 0 left"):
                await comms[1].barrier()


async def test_a_receive_from_a_rank_that_closed_the_group_but_not_its_router_ends():
    async with group((0, 1)) as comms:
        early = asyncio.ensure_future(comms[1].recv(0, name="never"))
        await comms[0].send(7, 1)
        await comms[0].close()
        assert await comms[1].recv(0) == 7
        for error in await asyncio.gather(early, comms[1].recv(0), return_exceptions=True):
            assert isinstance(error, PeerLostError)
            assert error.ranks == (0,)


async def test_a_subgroup_does_not_wait_for_a_member_that_left():
    async with group((0, 1)) as comms:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comms[0].new_group([0, 1]), 0.01)
        forming = asyncio.ensure_future(comms[1].new_group([0, 1]))
        await each(comms, lambda c: c.barrier())
        await comms[0].close()
        with pytest.raises(PeerLostError, match="rank 0 left"):
            await asyncio.wait_for(forming, 10)


async def test_closing_ends_a_call_that_can_never_complete():
    async with group((0, 1)) as comms:
        waiting = asyncio.ensure_future(comms[0].barrier())
        await asyncio.sleep(0)
        await comms[0].close(timeout=0.1)
        for call in (waiting, comms[0].barrier()):
            with pytest.raises(KungFuError, match="the group is closed"):
                await call


@pytest.mark.parametrize(("owner", "function"), [(os, "ftruncate"), (SharedMapping, "__init__")])
async def test_if_one_rank_gets_no_shared_memory_all_fall_back(
    owner, function, monkeypatch, caplog
):
    real, calls = getattr(owner, function), []

    def fail_for_the_second_board(*arguments, **options):
        if arguments[-1] == lib.kf_board_bytes(2):
            calls.append(arguments)
            if len(calls) == 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, function, fail_for_the_second_board)
    xs = [values(rank, 1_000_000) for rank in range(4)]
    async with group((0, 0, 1, 1)) as comms:
        for total in await each(comms, lambda c: c.all_reduce(xs[c.rank])):
            assert_same(total, reduced(xs))
    (warning,) = caplog.messages
    assert "No space left" in warning


def resources():
    gc.collect()
    return (
        sorted(os.listdir("/proc/self/fd")),
        sorted(os.listdir("/proc/self/task")),
        Path("/proc/self/maps").read_text().count("memfd:"),
        asyncio.all_tasks(),
    )


async def test_nothing_is_left_behind_and_a_name_can_be_used_again():
    before = resources()
    async with routers((0, 0, 1)) as members:
        for strategy in ("AUTO", "CLIQUE"):
            comms = await connect_all(members, strategy=strategy)
            pairs = await each(comms, lambda c: c.new_group([0, 1]))
            await each(comms, lambda c: c.all_reduce(np.ones(500_000)))
            await each(pairs[:2], lambda c: c.all_reduce(x := c.empty(500_000), op="max", out=x))
            await asyncio.gather(comms[0].send(b"x", 2), comms[2].recv(0))
            await each(comms, lambda c: c.close())
    assert resources() == before


@pytest.mark.parametrize("batch", [4, 200])
@pytest.mark.parametrize("refused", [None, 3, 9], ids=["shared", "member fails", "first fails"])
async def test_a_board_reaches_ranks_that_are_not_the_firsts_neighbours(
    batch, refused, monkeypatch, caplog
):
    real, passings = socket.socket.sendmsg, []

    def refuse_one_passing(sock, buffers, rights, flags):
        passings.extend(rights)
        if rights and len(passings) == refused:
            raise OSError(errno.ETOOMANYREFS, os.strerror(errno.ETOOMANYREFS))
        return real(sock, buffers, rights, flags)

    monkeypatch.setitem(share_board.__globals__, "MOST_DESCRIPTORS", batch)
    monkeypatch.setattr(socket.socket, "sendmsg", refuse_one_passing)
    before, xs = resources(), [values(rank, 100_000) for rank in range(8)]
    async with group((0,) * 7 + (1,)) as comms:
        for total in await each(comms, lambda c: c.all_reduce(xs[c.rank])):
            assert_same(total, reduced(xs))
    assert ["Too many references" in text for text in caplog.messages] == [True] * bool(refused)
    assert resources() == before
