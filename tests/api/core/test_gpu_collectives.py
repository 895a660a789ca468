"""Collectives on GPU arrays: on fake libraries whose work ends late, and on any real GPU."""

import asyncio
import os
import threading
import time
from functools import partial

import numpy as np
import pytest

import kungfu as kf
from support import fake_cuda
from support.fake_cuda import FakeDeviceArray, allow, counters, nccl_counters
from support.gpus import launch_on, needs_gpu, own_gpu, torch_device
from support.reference import DTYPES, assert_same, ops_for, reduced, scanned, values

HOST_PATH = {"KUNGFU_NCCL": "0"}
NCCL_DTYPES = set(DTYPES) - {"bool", "int16", "uint16", "complex64", "complex128"}


def check_every_collective(to_device, to_host, uses_nccl, lengths=(0, 3, 300_001)):
    rank, size = kf.rank(), kf.size()
    for length in lengths:
        xs = [values(other, (size, length)) for other in range(size)]
        uneven = [x[:other] for other, x in enumerate(xs)]
        longer = [np.concatenate([x, x[:1]]) for x in xs]
        total, to_last = reduced(xs), [0] * (size - 1) + [size]
        cases = [
            (kf.all_reduce, {}, xs, total),
            (kf.reduce, {"root": 1}, xs, total if rank == 1 else None),
            (kf.broadcast, {"root": 1}, xs, xs[1]),
            (kf.all_to_all, {}, xs, np.stack(xs)[:, rank]),
            (kf.scan, {"exclusive": True}, xs, scanned(xs, rank, exclusive=True)),
            (kf.reduce_scatter, {}, xs, total[rank : rank + 1]),
            (kf.reduce_scatter, {}, longer, np.array_split(reduced(longer), size)[rank]),
            (kf.all_gather, {}, xs, np.stack(xs)),
            (kf.all_gather, {"concat": True}, uneven, np.concatenate(uneven)),
            (kf.all_to_all, {"splits": to_last}, xs, np.concatenate(xs)[: size * to_last[rank]]),
            (kf.gather, {}, xs, None if rank else np.stack(xs)),
            (kf.scatter, {}, xs, xs[0][rank]),
        ]
        for number, (call, options, inputs, expected) in enumerate(cases):
            for in_place in (False, True)[: 2 if number < 5 else 1]:
                x, before = to_device(inputs[rank]), kf.nccl_use().calls
                out = None if expected is None else x if in_place else to_device(expected * 0)
                call(x, out=out, **options)
                if expected is not None:
                    assert_same(to_host(out), expected, f"case {number} of {length}")
                suits = call is not kf.scan and not (in_place and call is kf.all_to_all)
                if length:
                    assert kf.nccl_use().calls - before == (uses_nccl and suits), number
        # As in FSDP: the input is this rank's part of the output, or the other way round.
        whole = to_device(xs[rank])
        kf.reduce_scatter(whole, out=whole[rank : rank + 1])
        kf.all_gather(whole[rank : rank + 1], concat=True, out=whole)
        assert_same(to_host(whole), total)
        # Ranks need not keep their arrays in the same kind of memory.
        x = to_device(xs[rank]) if rank else xs[0].copy()
        kf.all_reduce_async(x, out=x, name="mixed").wait()
        assert_same(to_host(x) if rank else x, total)
        pair = [to_device(xs[rank]), to_device(xs[rank][0])]
        kf.grouped_all_reduce(pair, out=pair)
        assert_same(to_host(pair[1]), total[0])


def check_every_reduction(to_device, to_host, uses_nccl):
    for dtype in (name for name in DTYPES if name != "bfloat16"):
        for op in ops_for(dtype):
            xs = [(np.arange(5) * (rank + 1) % 4 * 6).astype(dtype) for rank in range(kf.size())]
            x, before = to_device(xs[kf.rank()]), kf.nccl_use().calls
            np.testing.assert_allclose(
                to_host(kf.all_reduce(x, op=op, out=x)), reduced(xs, op), 1e-3
            )
            drops_nan = "float" in dtype and op in ("min", "max")
            suits = dtype in NCCL_DTYPES and not drops_nan
            assert kf.nccl_use().calls - before == (uses_nccl and suits), (dtype, op)
    x = to_device(np.array([np.nan if kf.rank() else 1.0]))
    assert np.isnan(to_host(kf.all_reduce(x, op="max", out=x)))


def check_compression(to_device, to_host, uses_nccl):
    own = values(kf.rank(), 100_001)
    x, before = to_device(own), kf.nccl_use().calls
    kf.all_reduce(x, out=x, compression="int8")
    assert_same(to_host(x), kf.all_reduce(own, compression="int8"))
    assert kf.nccl_use().calls - before == (uses_nccl and kf.local_size() == kf.size())


def check_order_of_calls(to_device, to_host):
    rank, size = kf.rank(), kf.size()
    # Whichever path each takes, a call sees the result of the one before.
    x = to_device(np.ones(1000, "float32"))
    calls = [kf.all_reduce_async, kf.all_reduce_async, kf.scan_async, kf.all_reduce_async]
    kf.wait_all([call(x, out=x) for call in calls])
    assert (to_host(x) == size**2 * sum(range(size + 1))).all()

    named = {name: to_device(np.full(9, name + rank)) for name in range(6)}
    order = list(named)[:: -1 if rank % 2 else 1]
    kf.wait_all([kf.all_reduce_async(named[n], out=named[n], name=str(n)) for n in order])
    assert [to_host(x)[0] for x in named.values()] == [n * size + sum(range(size)) for n in named]

    with pytest.raises(kf.MismatchError, match=r"float32\[1\].*float32\[2\]"):
        kf.all_reduce(y := to_device(np.ones(1 + min(rank, 1), "float32")), out=y)

    # Kernels of two groups, launched in opposite orders, would wait for each other.
    groups = [kf.new_group(range(size)) for _ in range(2)][:: -1 if rank % 2 else 1]
    for _ in range(10):
        arrays = [to_device(np.ones(3)) for _ in groups]
        kf.wait_all([g.all_reduce_async(x, out=x) for g, x in zip(groups, arrays, strict=True)])
        assert [to_host(x)[0] for x in arrays] == [size, size]
    for group in groups[:: -1 if rank % 2 else 1]:
        group.close()


def check_streams_of_other_threads():
    rank, size = kf.rank(), kf.size()
    for stream, pending in [(2, False), (None, True)]:  # per-thread, and as in Numba
        late = partial(FakeDeviceArray, stream=stream, pending=pending, delay=0.05)
        out = late(np.zeros(size))
        gathering = kf.all_gather_async(late(np.full(1, 1.0 + rank)), concat=True, out=out)
        part = late(np.zeros(2))
        scattering = kf.scatter_async(None if rank else late(np.eye(size, 2) + 1), out=part)
        time.sleep(0.02)  # The router's thread makes the second requests.
        kf.wait_all([gathering, scattering])
        assert_same(out.to_numpy(), np.arange(size) + 1.0)
        assert_same(part.to_numpy(), np.eye(size, 2)[rank] + 1)


def use_the_fakes(uses_nccl, lengths):
    own_gpu()
    kit = FakeDeviceArray, FakeDeviceArray.to_numpy
    check_every_collective(*kit, uses_nccl, lengths)
    check_every_reduction(*kit, uses_nccl)
    check_compression(*kit, uses_nccl)
    check_order_of_calls(*kit)
    check_streams_of_other_threads()

    x = FakeDeviceArray(np.ones(100_000))
    kf.all_reduce(x, out=x)
    kf.barrier()
    before = counters()
    fake_cuda.runtime().fake_capture(fake_cuda.runtime().fake_new_stream(0), True)
    for _ in range(5):
        kf.all_reduce(x, out=x)
    kf.barrier()
    after = counters()
    assert after["pinned_allocations"] == before["pinned_allocations"]
    assert (after["loads"] == before["loads"]) == uses_nccl
    assert (
        after["device_synchronizes"] == after["blocking_streams"] == after["ruined_captures"] == 0
    )
    if uses_nccl:
        check_that_calls_do_not_wait()
        kf.set_strategy("RING")
        check_every_collective(*kit, False, [3])
        kf.shutdown()
        assert nccl_counters() | {"launches": 0} == {
            "inits": 3, "destroys": 3, "aborts": 0, "unfinished": 0, "launches": 0
        }  # fmt: skip


def check_that_calls_do_not_wait():
    x = FakeDeviceArray(np.ones(4))
    allow("kernels", 0)
    for _ in range(3):
        kf.all_reduce(x, out=x)
    assert kf.all_reduce(1) == kf.size()
    with pytest.raises(kf.CollectiveTimeoutError, match="GPU has not finished"):
        kf.barrier(timeout=0.01)
    assert nccl_counters()["unfinished"] == 3
    threading.Timer(0.02, allow, ["kernels"]).start()
    kf.barrier()
    assert nccl_counters()["unfinished"] == 0
    assert (x.to_numpy() == kf.size() ** 3).all()
    # More than may be unfinished at once.
    zero = FakeDeviceArray(np.zeros(1))
    kf.wait_all([kf.all_reduce_async(zero, out=zero) for _ in range(270)])
    assert zero.to_numpy() == 0


def test_nccl_on_one_host(fakes):
    launch_on("fake", fakes, use_the_fakes, [2], True, [0, 3, 300_001])


@pytest.mark.slow
def test_nccl_on_two_hosts(fakes):
    launch_on("fake", fakes, use_the_fakes, [2, 1], True, [3])


@pytest.mark.slow
@pytest.mark.parametrize("slots", [[2], [2, 1]], ids=str)
def test_the_host_path(slots, fakes):
    launch_on("fake", fakes, use_the_fakes, slots, False, [0, 3, 1_200_001], env=HOST_PATH)


def hold_back_the_last_loads():
    x = FakeDeviceArray(np.ones(2**22, "float32"))
    kf.all_reduce(x, out=x)
    stores = counters()["stores"]
    allow("loads", 9)
    handle = kf.all_reduce_async(x, out=x)
    while counters()["stores"] == stores:
        assert not handle.done()
    allow("loads")
    handle.wait()
    assert (x.to_numpy() == 4).all()


@pytest.mark.slow
@pytest.mark.parametrize("slots", [[2], [1, 1]], ids=str)
def test_results_return_to_the_device_before_all_input_has_left_it(slots, fakes):
    launch_on("fake", fakes, hold_back_the_last_loads, slots, env=HOST_PATH)


class DlpackArray:
    """A fake device array that offers only DLPack, and so has no stream that could wait."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version):
        interface = self.array.__cuda_array_interface__
        owner = type("Owner", (), {"__array_interface__": interface})
        return np.asarray(owner()).__dlpack__(max_version=max_version)


async def embed_two_ranks():
    from kungfu.collective import Communicator
    from kungfu.transport import Router

    async with Router() as one, Router() as two:
        addresses = [one.address, two.address]
        ranks = await asyncio.gather(*(Communicator.connect(r, addresses) for r in (one, two)))
        xs = [FakeDeviceArray(np.full(3, rank + 1.0), device=rank) for rank in (0, 1)]
        await asyncio.gather(*(c.all_reduce(x, out=x) for c, x in zip(ranks, xs, strict=True)))
        await asyncio.gather(*(each.barrier() for each in ranks))
        assert nccl_counters()["unfinished"] == 0
        assert [x.to_numpy()[0] for x in xs] == [3, 3]
        assert nccl_counters()["inits"] == 2
        await asyncio.gather(*(each.close() for each in ranks))


def use_one_process():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
    asyncio.run(embed_two_ranks())
    x, out = (FakeDeviceArray(np.full(3, value), stream=None) for value in (5.0, 0.0))
    kf.all_reduce(x, out=x)
    allow("kernels", 0)
    threading.Timer(0.05, allow, ["kernels"]).start()
    kf.all_reduce(DlpackArray(x), out=DlpackArray(out))
    assert (out.to_numpy() == 5).all() and kf.nccl_use().calls == 2
    other = FakeDeviceArray(np.ones(3), device=1)
    kf.all_reduce(other, out=out)
    assert (out.to_numpy() == 1).all() and kf.nccl_use().calls == 2


def test_awaited_calls_dlpack_and_a_second_device(fakes):
    launch_on("fake", fakes, use_one_process, [1])


def use_a_gpu(uses_nccl):
    import torch

    device = torch_device()
    kit = (lambda x: torch.from_numpy(x).to(device)), (lambda x: x.cpu().numpy())
    check_every_collective(*kit, uses_nccl)
    check_every_reduction(*kit, uses_nccl)
    check_order_of_calls(*kit)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = torch.zeros(1 << 24, device=device)
        torch.cuda._sleep(2_000_000_000)
        result = kf.all_reduce(x.add_(1))
        assert not (uses_nccl and stream.query()), "the call has waited for the device"
        assert result.is_cuda and (result == kf.size()).all()


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("uses_nccl", [True, False])
def test_on_a_gpu(uses_nccl):
    launch_on("real", None, use_a_gpu, [2], uses_nccl, env=None if uses_nccl else HOST_PATH)
