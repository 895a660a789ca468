"""Collectives on GPU arrays: on a fake runtime whose copies are late, and on any real GPU."""

import numpy as np
import pytest

import kungfu as kf
from support import fake_cuda
from support.fake_cuda import FakeDeviceArray
from support.jobs import launch, ranks, report, report_error
from support.reference import assert_same, reduced, scanned, values


@pytest.fixture(scope="module")
def fake_runtime(tmp_path_factory):
    library = fake_cuda.build_fake_runtime(tmp_path_factory.mktemp("cuda"))
    return {"KUNGFU_CUDA_RUNTIME": str(library)}


def check_every_collective(to_device, to_host):
    rank, size = kf.rank(), kf.size()
    for length in (0, 3, 1_200_001):
        xs = [values(other, (size, length)) for other in range(size)]
        uneven = [x[: other + 1] for other, x in enumerate(xs)]
        total = reduced(xs)
        cases = [
            (kf.all_reduce, {}, xs, total),
            (kf.reduce, {"root": 1}, xs, total if rank == 1 else None),
            (kf.broadcast, {"root": 1}, xs, xs[1]),
            (kf.all_to_all, {}, xs, np.stack(xs)[:, rank]),
            (kf.scan, {"exclusive": True}, xs, scanned(xs, rank, exclusive=True)),
            (kf.reduce_scatter, {}, xs, total[rank : rank + 1]),
            (kf.all_gather, {}, xs, np.stack(xs)),
            (kf.all_gather, {"concat": True}, uneven, np.concatenate(uneven)),
            (kf.gather, {}, xs, None if rank else np.stack(xs)),
            (kf.scatter, {}, xs, xs[0][rank]),
        ]
        for number, (call, options, inputs, expected) in enumerate(cases):
            for in_place in (False, True)[: 2 if number < 5 else 1]:
                x = to_device(inputs[rank])
                out = None if expected is None else x if in_place else to_device(expected * 0)
                call(x, out=out, **options)
                if expected is not None:
                    assert_same(to_host(out), expected, f"case {number} of {length}")
        # Ranks need not keep their arrays in the same kind of memory.
        x = to_device(xs[rank]) if rank else xs[0].copy()
        kf.all_reduce_async(x, out=x, name="mixed").wait()
        assert_same(to_host(x) if rank else x, total)
        pair = [to_device(xs[rank]), to_device(xs[rank][0])]
        kf.grouped_all_reduce(pair, out=pair)
        assert_same(to_host(pair[1]), total[0])


def use_the_fake():
    check_every_collective(FakeDeviceArray, FakeDeviceArray.to_numpy)
    x = FakeDeviceArray(np.ones(1_000_000))
    kf.all_reduce(x, out=x)
    before = fake_cuda.counters()
    for _ in range(5):
        kf.all_reduce(x, out=x)
    after = fake_cuda.counters()
    assert after["pinned_allocations"] == before["pinned_allocations"]
    assert after["device_synchronizes"] == after["blocking_streams"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("slots", [[2], [2, 1]], ids=str)
def test_every_collective_on_the_fake(slots, fake_runtime):
    launch(use_the_fake, slots, env=fake_runtime)


def hold_back_the_last_loads():
    x = FakeDeviceArray(np.ones(2**22, "float32"))
    fake_cuda.drain()
    fake_cuda.allow("loads", 9)
    handle = kf.all_reduce_async(x, out=x)
    while fake_cuda.counters()["stores"] == 0:
        assert not handle.done()
    fake_cuda.allow("loads")
    handle.wait()
    assert (x.to_numpy() == 2).all()


@pytest.mark.parametrize("slots", [[2], [1, 1]], ids=str)
@pytest.mark.slow
def test_results_return_to_the_device_before_all_input_has_left_it(slots, fake_runtime):
    launch(hold_back_the_last_loads, slots, env=fake_runtime)


def fail_midway():
    x = FakeDeviceArray(np.ones(2**22, "float32"))
    kf.all_reduce(x, out=x)
    if kf.rank() == 1:
        fake_cuda.fail("cudaEventQuery", 700, after=3)
    try:
        kf.all_reduce(x, out=x)
        report("finished")
    except kf.KungFuError as error:
        report_error(error)


def test_a_failed_copy_is_reported_on_every_rank(fake_runtime):
    with ranks(fail_midway, (0, 0), env=fake_runtime) as job:
        for rank in job:
            assert "rank 1 could not copy a GPU array" in rank.await_report("error")["text"]


def use_a_gpu():
    import torch

    check_every_collective(lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy())
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 24, device="cuda")
        torch.cuda._sleep(100_000_000)
        result = kf.all_reduce(x.add_(1))
    assert result.is_cuda
    assert (result == kf.size()).all()


@pytest.mark.skipif(not fake_cuda.has_gpu(), reason="needs a GPU")
def test_every_collective_on_a_gpu():
    launch(use_a_gpu, [2], flags=["-allow-nvlink"])
