import asyncio
import contextlib
import gc
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

from kungfu.collective import (
    CollectiveTimeoutError,
    MismatchError,
    NotSavedError,
    PeerLostError,
    p2p,
)
from kungfu.native import KungFuError
from kungfu.transport import Router
from support import ROOT
from support.peer_calls import AwaitedCalls

# Counts of float32: within the header's message, sent at once, and sent in chunks when asked for.
SMALL, MEDIUM, LARGE = 5, 30_000, 700_000
SIZES = [SMALL, MEDIUM, LARGE]
HOSTS = {"one-host": ["127.0.0.1"] * 3, "two-hosts": ["127.0.0.1", "127.0.0.2", "127.0.0.2"]}
SOURCE = os.path.dirname(p2p.__file__)

start = asyncio.create_task
assert_equal = np.testing.assert_array_equal


def values(count, first=0):
    return np.arange(first, first + count, dtype=np.float32)


@contextlib.asynccontextmanager
async def group_on(routers, prefix="world", stall_warning=0):
    addresses = [router.address for router in routers]
    group = [
        AwaitedCalls(router, addresses, rank, prefix, 30, stall_warning)
        for rank, router in enumerate(routers)
    ]
    try:
        yield group
    finally:
        await asyncio.gather(*(calls.close() for calls in group))


@pytest.fixture(params=HOSTS)
async def routers(request):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Router(f"{h}:0")) for h in HOSTS[request.param]]


@pytest.fixture
async def group(routers):
    async with group_on(routers) as members:
        yield members


async def transfer(group, x, **options):
    return (await asyncio.gather(group[0].send(x, 1), group[1].recv(0, **options)))[1]


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def interrupt(task):
    """The task's result, or None if cancelling came in time."""
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def test_dtype_and_shape_travel_with_the_data(group):
    for x in [
        *(values(count) for count in (*SIZES, 16384, 16385)),
        values(LARGE).reshape(700, -1).T[::-1],
        values(6).astype(ml_dtypes.bfloat16).reshape(2, 3),
        np.array(7, np.int8),
        np.empty((1, 0, 2), np.complex64),
        np.array([True, False]),
        np.array(["é", "long"]),
        np.array(["2020-01-02"], "M8[D]"),
        np.array([(1, [2.5, 3])], [("a", "i2"), ("b", "f8", (2,))]),
    ]:
        received = await transfer(group, x)
        assert (type(received), received.dtype, received.shape) == (np.ndarray, x.dtype, x.shape)
        assert received.tobytes() == x.tobytes() and received.flags.writeable
    assert (await transfer(group, b"abc")).tobytes() == b"abc"
    assert (await transfer(group, np.array([1, 2], ">i4"))).tolist() == [1, 2]
    for count in (0, SMALL, LARGE):
        tensor = torch.arange(count).bfloat16().requires_grad_()
        received = await transfer(group, tensor)
        assert received.dtype == torch.bfloat16 and torch.equal(received, tensor)


@pytest.mark.parametrize("count", SIZES)
async def test_out_is_filled_in_place_and_a_wrong_one_loses_nothing(group, count):
    sending = [start(group[0].send(values(count, first), 1, name="w")) for first in (0, 1)]
    for wrong, spelled in [
        (np.zeros(count, np.int32), rf"int32\[{count}\]"),
        (np.zeros((count, 1), np.float32), rf"float32\[{count}, 1\]"),
    ]:
        words = (
            rf"recv 'w' from rank 0 failed: rank 0 sent float32\[{count}\], but out is {spelled}"
        )
        with pytest.raises(MismatchError, match=words):
            await group[1].recv(0, name="w", out=wrong)
        assert not wrong.any()
    base, tensor = np.zeros((count, 2), np.float32), torch.zeros(count)
    column = base[:, 1]
    assert await group[1].recv(0, name="w", out=column) is column
    assert await group[1].recv(0, name="w", out=tensor) is tensor
    assert_equal(base, np.stack([np.zeros(count), values(count)], 1))
    assert_equal(tensor, values(count, 1))
    await asyncio.gather(*sending)


async def test_order_is_kept_per_peer_and_name_and_names_do_not_block_each_other(routers, group):
    counts = [LARGE, SMALL, MEDIUM, SMALL, LARGE, 0]
    async with group_on(routers, "other") as other:
        senders = [(group[0], "a"), (group[0], "b"), (group[2], "a"), (other[0], "a")]
        sending = [
            start(calls.send(values(count, 10 * number + index), 1, name=name))
            for index, count in enumerate(counts)
            for number, (calls, name) in enumerate(senders)
        ]
        receivers = [(group[1], 0, "a"), (group[1], 0, "b"), (group[1], 2, "a"), (other[1], 0, "a")]
        for number, (calls, src, name) in reversed(list(enumerate(receivers))):
            receiving = [start(calls.recv(src, name=name)) for _ in counts]
            for index, count in enumerate(counts):
                assert_equal(await receiving[index], values(count, 10 * number + index))
        await asyncio.gather(*sending)


@pytest.mark.parametrize("count", SIZES)
async def test_sendrecv_shifts_a_ring_in_place(group, count):
    bases = [values(count + 1, 100 * rank) for rank in range(3)]
    expected = [base.copy() for base in bases]
    for source, target in [np.s_[:, :], np.s_[1:, :-1], np.s_[:, ::-1], np.s_[::2, ::2]]:
        await asyncio.gather(
            *(
                calls.sendrecv(base[source], (rank + 1) % 3, (rank - 1) % 3, out=base[target])
                for rank, (calls, base) in enumerate(zip(group, bases, strict=True))
            )
        )
        sent = [base[source].copy() for base in expected]
        for rank in range(3):
            expected[rank][target] = sent[rank - 1]
        assert_equal(bases, expected)


async def test_sendrecv_keeps_its_place_and_survives_two_wrong_outs(group):
    first = start(group[0].sendrecv(values(LARGE), 1, 1, out=values(1)))
    second = start(group[0].send(values(SMALL), 1))
    with pytest.raises(MismatchError, match="rank 0 sent"):
        await group[1].sendrecv(values(LARGE, 1), 0, 0, out=values(2))
    with pytest.raises(MismatchError, match="rank 1 sent"):
        await first
    assert_equal(await group[0].recv(1), values(LARGE, 1))
    assert_equal(await group[1].recv(0), values(LARGE))
    assert_equal(await group[1].recv(0), values(SMALL))
    await second


async def test_a_cancelled_sendrecv_stops_both_halves_and_gives_up_its_places(group):
    for count in range(1, 8):
        task = start(group[0].sendrecv(values(LARGE), 1, 1))
        await turns(count)
        assert await interrupt(task) is None
        assert not [each for each in asyncio.all_tasks() if SOURCE in repr(each.get_coro().cr_code)]
    swap = group[0].sendrecv(1, 1, 1), group[1].sendrecv(2, 0, 0)
    assert await asyncio.gather(*swap) == [2, 1]


async def test_recv_any_takes_the_oldest_message_and_probe_only_looks(group):
    calls, sent = group[0], [(2, SMALL), (1, LARGE), (0, MEDIUM), (2, 0), (1, SMALL)]
    assert await calls.probe(name="a") is None
    sending = []
    for index, (src, count) in enumerate(sent):
        sending.append(start(group[src].send(values(count, index), 0, name="a")))
        await asyncio.sleep(0)
        await group[src].send_object(index, 0, name="sent")
        assert await calls.recv_object(src, name="sent") == index
    assert await calls.probe(1, "a") == (1, np.float32, (LARGE,))
    assert await calls.probe(1) is None
    with pytest.raises(MismatchError, match=r"'a' from any rank failed: rank 2 sent float32\[5\]"):
        await calls.recv_any("a", values(6))
    for index, (src, count) in enumerate(sent):
        assert await calls.probe(name="a") == (src, np.float32, (count,))
        rank, x = await calls.recv_any("a", out=values(count) if index % 2 else None)
        assert rank == src
        assert_equal(x, values(count, index))
    await asyncio.gather(*sending)
    waiting = [start(calls.recv_any()), start(calls.recv(1)), start(calls.recv_any())]
    await asyncio.sleep(0)
    for number in range(3):
        await group[1].send(torch.tensor(number), 0)
    assert await asyncio.gather(*waiting) == [(1, 0), 1, (1, 2)]


async def test_objects_keep_their_order_among_arrays_and_only_recv_object_unpickles(group):
    for obj in [{"loss": 0.5}, None, [values(LARGE).tobytes()]]:
        sending = asyncio.gather(group[0].send_object(obj, 1), group[0].send(values(LARGE), 1))
        for out in (None, np.zeros(4, np.uint8)):
            with pytest.raises(MismatchError, match=r"rank 0 sent an object.*with recv_object"):
                await group[1].recv(0, out=out)
        assert await group[1].probe(0) == (0, object, ())
        assert await group[1].recv_object(0) == obj
        with pytest.raises(MismatchError, match=r"sent float32\[700000\], not an object"):
            await group[1].recv_object(0)
        assert_equal(await group[1].recv(0), values(LARGE))
        await sending


async def test_calls_that_need_not_wait_still_let_the_loop_turn(group):
    sending = start(group[0].send(1, 1))
    while await group[1].probe(0) is None:
        pass
    await sending
    other = start(asyncio.sleep(0))
    for _ in range(200):
        await group[0].send(1, 1)
    assert other.done()


async def test_a_rank_can_be_its_own_peer(group):
    calls, heard = group[1], asyncio.Queue()
    for count in SIZES:
        x = values(count)
        await calls.send(x, 1)
        x += 1
        await calls.sendrecv(x, 1, 1, out=x)
        assert_equal(x, values(count))
        assert_equal(await calls.recv(1), values(count, 1))
        await calls.put(x, 1, queue=0)
        await calls.save("x", x)
        assert_equal(await calls.get(1, queue=0), await calls.request(1, "x"))
    calls.on_control("note", lambda *message: heard.put_nowait(message))
    await calls.send_control(1, "note", b"me")
    assert await heard.get() == (1, b"me") and await calls.ping(1) > 0


async def test_a_send_that_timed_out_leaves_no_trace(group):
    for _ in range(2):
        with pytest.raises(CollectiveTimeoutError, match="send to rank 1 timed out") as caught:
            await group[0].send(values(LARGE), 1, timeout=0.05)
        assert caught.value.ranks == (1,)
    with pytest.raises(CollectiveTimeoutError, match="recv from rank 0"):
        await group[1].recv(0, out=values(SMALL), timeout=0.02)
    assert_equal(await transfer(group, values(SMALL, 3), out=values(SMALL)), values(SMALL, 3))


async def test_cancelled_receives_lose_nothing(group):
    generator = random.Random(1)
    counts = [generator.choice(SIZES) for _ in range(40)]
    sending = [start(group[0].send(values(count, i), 1)) for i, count in enumerate(counts)]
    for index, count in enumerate(counts):
        received, patience = None, generator.randrange(3)
        while received is None:
            out = generator.choice([None, np.empty(count, np.float32)])
            task = start(group[1].recv(0, out=out))
            await turns(1 + patience)
            received, patience = await interrupt(task), patience + 1
            if received is None and out is not None:
                out[:] = -1
        assert_equal(received, values(count, index))
    await asyncio.gather(*sending)


async def test_cancelled_sends_arrive_whole_and_in_order_or_not_at_all(group):
    generator, firsts, completed = random.Random(2), [], []

    async def receive_all():
        while (x := await group[1].recv(0)).size:
            assert x.size in SIZES
            assert_equal(x, values(x.size, x[0]))
            firsts.append(int(x[0]))

    receiving = start(receive_all())
    await group[0].send(values(SMALL, -1), 1)
    for index in range(80):
        x = values(generator.choice(SIZES), index)
        task = start(group[0].send(x, 1))
        await turns(generator.randrange(1, 8))
        await interrupt(task)
        x[:] = -5
        if not task.cancelled():
            completed.append(index)
    await group[0].send([], 1)
    await receiving
    assert firsts == sorted(set(firsts)) and set(completed) <= set(firsts)
    assert 0 < len(completed) < 80


async def test_the_store_keeps_three_versions_and_says_what_is_missing(group):
    owner, reader = group[:2]
    with pytest.raises(NotSavedError, match=r"^rank 0 has not saved 'w'\. It has saved nothing"):
        await reader.request(0, "w")
    x = values(LARGE)
    saving = owner.save("w", x)
    x[:] = 0
    await saving
    for version in (5, 1, "1", 5, np.int64(2)):
        await owner.save("w", values(SMALL, int(version)), version=version)
    await owner.save("t", torch.ones(2), version=1)
    assert_equal(await reader.request(0, "w"), values(LARGE))
    assert torch.equal(await reader.request(0, "t", version=1), torch.ones(2))
    found = await asyncio.gather(*(reader.request(0, "w", version=v) for v in (1, "1", 2)))
    assert [array[0] for array in found] == [1, 1, 2]
    held = "holds the unversioned value, version 1, version '1', version 2"
    with pytest.raises(KeyError, match=f"rank 0 does not hold version 5 of 'w'. It {held}"):
        await reader.request(0, "w", version=5)
    with pytest.raises(KungFuError, match="the unversioned value of 't'"):
        await reader.request(0, "t")
    with pytest.raises(NotSavedError, match="It has saved 'w', 't'"):
        await reader.request(0, "W")
    for version in (None, 2):
        with pytest.raises(MismatchError, match=r"rank 0 saved float32\[\d+\], but out is int64"):
            await reader.request(0, "w", version=version, out=np.zeros(1, np.int64))
    assert await reader.request(0, "w", out=x) is x
    assert_equal(x, values(LARGE))


async def test_readers_see_whole_values_amid_saves_and_cancellations(group):
    generator = random.Random(3)

    async def keep_saving():
        for step in range(1, 1 << 20):
            await group[0].save("w", np.full(LARGE, step, np.float32))
            await turns(2)

    async def read(calls):
        steps = []
        for _ in range(12):
            abandoned = start(calls.request(0, generator.choice(["w", "other"])))
            await turns(generator.randrange(1, 8))
            await interrupt(abandoned)
            x = await calls.request(0, "w")
            assert x.size == LARGE and x.min() == x.max()
            steps.append(x[0])
        assert steps == sorted(steps) and steps[0] < steps[-1]

    await group[0].save("other", values(MEDIUM))
    saving = start(keep_saving())
    await asyncio.gather(read(group[1]), read(group[2]))
    await interrupt(saving)


async def test_put_copies_and_waits_only_at_its_bound(group):
    quarter = (16 << 20) // 4  # of the 64 MiB that a queue holds, beside 1,024 arrays
    for queue, counts in [(0, [quarter] * 4), (1, [4 * quarter + 1]), ("0", [16_000] * 1088)]:
        # Of the last, 64 go at once, within the receiver's 4 MiB.
        for index, count in enumerate(counts):
            x = values(count, index)
            putting = group[0].put(x, 1, queue=queue)
            x[:] = -1
            await putting
        with pytest.raises(CollectiveTimeoutError, match=r"to rank 1 timed out.*queue is full"):
            await group[0].put(values(SMALL, -2), 1, queue=queue, timeout=0.02)
        waiting = start(group[0].put(values(SMALL, len(counts)), 1, queue=queue))
        for index, count in enumerate([*counts, SMALL]):
            assert_equal(await group[1].get(0, queue=queue), values(count, index))
        await waiting


async def test_more_small_puts_than_every_buffer_holds_stay_in_order(group):
    async def produce():
        for index in range(1500):
            await group[0].put(values(4000, index), 1, queue="q")

    producing, out = start(produce()), values(4000)
    await asyncio.sleep(0.1)
    assert not producing.done()
    assert await transfer(group, 7) == 7
    for index in range(1500):
        assert (await group[1].get(0, queue="q", out=out))[0] == index
    await producing


async def test_a_small_send_has_the_value_that_its_array_had_at_the_call(group):
    x = values(MEDIUM)
    sending = group[0].calls.send(x, 1).run_in_background()
    x[:] = 0
    assert_equal(await group[1].recv(0), values(MEDIUM))
    assert sending.done()


async def test_close_fails_calls_counts_what_it_drops_and_leaves_no_task(routers, group, caplog):
    calls = group[0]
    await calls.save("w", values(LARGE))
    for dst in (1, 1, 2):
        await calls.put(values(LARGE), dst, queue=0)
    await calls.put(values(LARGE), 0, queue=0)
    pending = [
        start(call)
        for call in (
            calls.recv(1),
            calls.recv(1),
            calls.send(values(LARGE), 1),
            calls.sendrecv(values(LARGE), 2, 2),
            calls.get(2, queue=0),
        )
    ]
    await turns(3)
    closing = start(calls.close())
    for task in pending:
        with pytest.raises(KungFuError, match="closed during the call"):
            await task
        assert not task.cancelling()
    await closing
    with pytest.raises(KungFuError, match="ping to rank 1 failed: the group is closed"):
        await calls.ping(1)
    assert [record.getMessage()[:38] for record in caplog.records] == [
        "dropping 2 queued array(s) for rank 1:",
        "dropping 1 queued array(s) for rank 2:",
        "dropping 1 queued array(s) for rank 0:",
    ]
    assert not [task for task in asyncio.all_tasks() if SOURCE in repr(task.get_coro().cr_code)]


async def test_calls_that_need_a_lost_rank_raise_and_the_others_go_on(routers, group):
    await group[2].send(values(SMALL), 0, name="last words")
    await group[0].put(values(LARGE), 2, queue=0)
    pending = [
        start(group[0].recv(2)),
        start(group[0].send(values(LARGE), 2)),
        start(group[0].sendrecv(values(LARGE), 2, 1, name="other")),
    ]
    await group[0].ping(2)
    routers[0].mark_lost(routers[2].address, "it was killed")
    for call in [
        *pending,
        group[0].request(2, "w"),
        group[0].ping(2),
        group[0].send_control(2, "c", b""),
        group[0].put(1, 2, queue=0),
    ]:
        with pytest.raises(PeerLostError, match=r"failed: lost rank 2: .*it was killed") as caught:
            await call
        assert caught.value.ranks == (2,)
    assert_equal(await group[0].recv(2, name="last words"), values(SMALL))
    assert await transfer(group, 4) == 4


async def test_a_stall_warns_once_and_a_timeout_names_the_ranks_waited_for(routers, group, caplog):
    await group[0].ping(1)
    await transfer(group, 0)
    async with group_on(routers, "impatient", stall_warning=0.02) as (calls, *_):
        with caplog.at_level(logging.WARNING, "kungfu"):
            with pytest.raises(CollectiveTimeoutError, match=r"timed out after 0\.2 s") as caught:
                await calls.sendrecv(1, 1, 2, name="100%s", timeout=0.2)
    assert caught.value.ranks == (2,)
    (record,) = caplog.records
    assert "sendrecv '100%s' to rank 1 and from rank 2 has waited 0.02 s" in record.getMessage()


async def test_a_timeout_tells_of_a_failed_dial():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", 0))
        async with Router() as router:
            calls = AwaitedCalls(
                router, [router.address, f"127.0.0.2:{deaf.getsockname()[1]}"], 0, "", 9
            )
            with pytest.raises(
                CollectiveTimeoutError, match=r"rank 1 .*Could not connect"
            ) as caught:
                await calls.send(1, 1, timeout=0.5)
            assert isinstance(caught.value.__cause__, OSError)
            await calls.close()


async def test_control_handlers_get_the_rank_and_miss_nothing(group):
    heard = asyncio.Queue()

    async def hear_later(rank, data):
        await heard.put(("async", rank, len(data)))

    await group[0].send_control(1, "c", b"early")
    await asyncio.to_thread(group[1].on_control, "c", lambda *message: heard.put_nowait(message))
    assert await heard.get() == (0, b"early")
    group[1].on_control("c", None)
    await group[2].send_control(1, "c", b"late")
    largest = start(group[2].send_control(1, "c", bytearray(1_000_000)))
    await group[2].ping(1)
    assert heard.empty()
    group[1].on_control("c", hear_later)
    assert [await heard.get(), await heard.get()] == [("async", 2, 4), ("async", 2, 1_000_000)]
    await largest


async def test_bad_arguments_raise_before_the_loop_is_involved(group):
    calls, frozen = group[0], np.broadcast_to(1, ())
    for call, error, words in [
        (lambda: calls.send(1, 3), ValueError, "dst is 3, but the group's ranks run from 0 to 2"),
        (lambda: calls.recv(-1), ValueError, "src is -1"),
        (lambda: calls.ping(1.0), TypeError, "integer"),
        (lambda: calls.ping(True), TypeError, "integer"),
        (lambda: calls.send("text", 1), TypeError, "not str"),
        (lambda: calls.send(1, 1, name=7), TypeError, "name must be a string"),
        (lambda: calls.send(1, 1, name="é" * 501), ValueError, "1000 bytes"),
        (lambda: calls.recv(1, out=frozen), ValueError, "read-only"),
        (lambda: calls.recv(1, timeout=float("nan")), ValueError, "0 or more"),
        (lambda: calls.recv(1, timeout="1"), TypeError, "seconds"),
        (lambda: calls.save("w", 1, version=1.5), TypeError, "integer or a string"),
        (lambda: calls.request(1, "w", version=2**63), ValueError, "64 bits"),
        (lambda: calls.put(1, 1, queue=None), TypeError, "queue must be"),
        (lambda: calls.send_control(1, "c", 5), TypeError, "must be bytes"),
        (lambda: calls.send_control(1, "c", bytes(1_000_001)), ValueError, "1000000 bytes"),
        (lambda: calls.on_control("c", 5), TypeError, "handler"),
    ]:
        with pytest.raises(error, match=words):
            call()
    name = "é" * 500
    await (await asyncio.to_thread(calls.send, 5, np.int64(1), name=name))
    assert await group[1].recv(0, name=name, timeout=float("inf")) == 5


@pytest.mark.slow
async def test_memory_stays_flat_when_every_name_is_new(group, monkeypatch):
    monkeypatch.setattr("kungfu.collective.p2p._routes._ROUTES_KEPT", 2)

    async def rounds(numbers):
        for number in numbers:
            await group[0].send(1, 1, name=f"step {number}")
            await group[1].recv(0, name=f"step {number}")
            await group[0].put(1, 1, queue=number)
            await group[1].get(0, queue=number)
            await group[0].save("w", 1, version=number)
            await group[1].request(0, "w", version=number)

    await rounds(range(10))
    tracemalloc.start()
    try:
        await rounds(range(10, 210))
        gc.collect()
        ours = [tracemalloc.Filter(True, f"{SOURCE}/*")]
        kept = tracemalloc.take_snapshot().filter_traces(ours).traces
    finally:
        tracemalloc.stop()
    assert 0 < len(kept) < 100


READER = """
import asyncio, os, signal, sys, uvloop
from kungfu.transport import Router
from support.peer_calls import AwaitedCalls

async def main():
    async with Router(sys.argv[2] + ":0") as router:
        calls = AwaitedCalls(router, [sys.argv[1], "127.0.0.1:1", router.address], 2, "world", 60)
        print(router.address, flush=True)
        x = await calls.recv(0)
        await calls.send(f"{type(x).__name__} {x.dtype} {x.tolist()}".encode(), 0)
        await calls.request(0, "small")
        reading = asyncio.create_task(calls.request(0, "w"))
        await asyncio.sleep(0)
        signal.raise_signal(signal.SIGSTOP)
        x = await reading
        await calls.send([x.min(), x.max()], 0)
        await calls.recv(0)

uvloop.run(main())
"""


@pytest.mark.slow
async def test_a_frozen_reader_stalls_nobody_and_a_killed_one_is_reported(routers):
    host = routers[2].address.split(":")[0]
    command = [sys.executable, "-c", READER, routers[0].address, host]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
        try:
            address = (await asyncio.to_thread(child.stdout.readline)).strip()
            addresses = [routers[0].address, routers[1].address, address]
            owner, reader = (AwaitedCalls(routers[r], addresses, r, "world", 60) for r in (0, 1))
            await owner.save("small", 0)
            await owner.save("w", np.full(LARGE, 1.0))
            await owner.send(torch.tensor([1.5]).bfloat16(), 2)
            assert (await owner.recv(2)).tobytes() == b"ndarray bfloat16 [1.5]"
            await asyncio.to_thread(os.waitid, os.P_PID, child.pid, os.WSTOPPED)

            with pytest.raises(CollectiveTimeoutError, match=r"ping to rank 2 .* frozen"):
                await owner.ping(2, timeout=0.1)
            for step in range(2, 6):
                await owner.save("w", np.full(LARGE, step))
                assert (await reader.request(0, "w") == step).all()
            child.send_signal(signal.SIGCONT)
            assert (await owner.recv(2)).tolist() == [1, 1]

            waiting = start(owner.recv(2))
            child.kill()
            with pytest.raises(PeerLostError, match="recv from rank 2 failed: lost rank 2"):
                await waiting
            await asyncio.gather(owner.close(), reader.close())
        finally:
            child.kill()


ON_A_GPU = """
import asyncio, numpy as np
from kungfu.transport import Router
from support.peer_calls import AwaitedCalls
from support.fake_cuda import FakeDeviceArray as Gpu, allow, counters

def check(found, expected):
    np.testing.assert_array_equal(found.to_numpy() if isinstance(found, Gpu) else found, expected)

async def main():
    async with Router() as one, Router() as two:
        addresses = [one.address, two.address]
        a, b = AwaitedCalls(one, addresses, 0, "", 30), AwaitedCalls(two, addresses, 1, "", 30)
        for count in (0, 5, 700_000):
            x = np.arange(count, dtype=np.float32)
            check((await asyncio.gather(a.send(Gpu(x), 1), b.recv(0, out=Gpu(-x))))[1], x)
            left, right = Gpu(x + 1), Gpu(x + 2)
            swap = a.sendrecv(left, 1, 1, out=left), b.sendrecv(right, 0, 0, out=right)
            await asyncio.gather(*swap)
            check(left, x + 2), check(right, x + 1)
            # The late array is still first.
            await asyncio.gather(a.put(Gpu(x, delay=0.02), 1, queue=0), a.put(x + 1, 1, queue=0))
            check(await b.get(0, queue=0), x), check(await b.get(0, queue=0, out=left), x + 1)
            await asyncio.gather(a.save("w", x + 1), a.save("w", Gpu(x + 3)))
            check(await b.request(0, "w", out=right), x + 3)

        allow("loads", 0)
        sending = asyncio.create_task(a.send(Gpu(x), 1))
        assert await a.ping(1) > 0 and not sending.done(), "a stuck copy must not stop the loop"
        allow("loads")
        out = Gpu(-x)
        out.to_numpy()
        allow("stores", 0)
        receiving = asyncio.create_task(b.recv(0, out=out))
        await sending
        await asyncio.sleep(0.05)
        assert not receiving.done()
        receiving.cancel()
        allow("stores")
        await asyncio.wait([receiving])
        assert receiving.cancelled()
        check(await b.recv(0), x)
        assert counters()["device_synchronizes"] == 0
        await asyncio.gather(a.close(), b.close())

asyncio.run(main())
"""


def test_gpu_arrays_on_the_fake_runtime(fakes):
    environment = os.environ | fakes | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-c", ON_A_GPU], env=environment, check=True, timeout=100)
