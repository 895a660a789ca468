"""Calls that nobody waits for: the torch backend's against Gloo's, and `kf`'s at leaving."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import kungfu as kf
from kungfu.native import lib
from support.forking import fork
from support.jobs import identity

LARGE = 1 << 20
# Longer than any fixed grace that leaving gives.
LATE = 6
ON_BOTH = ("mismatch", "names", "queued")


@pytest.fixture
def run(tmp_path):
    def run(scenario, statuses, *arguments, **variables):
        hosts = [0, 1, 1][: len(statuses)]
        places = [identity(rank, hosts, tmp_path) | variables for rank in range(len(hosts))]
        children = [([rank, *arguments], place) for rank, place in enumerate(places)]
        return fork(scenario, children, statuses, tmp_path)

    return run


def init(rank, **options):
    size, url = int(os.environ["KUNGFU_SIZE"]), f"file://{os.getcwd()}/torch"
    dist.init_process_group("kungfu", url, rank=rank, world_size=size, **options)


def await_true(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def outlive_rank_0(rank):
    if rank == 0:
        return Path("first").symlink_to(f"/proc/{os.getpid()}")
    await_true(lambda: Path("first").is_symlink() and not Path("first").exists())


def gapped(rows, value=0):
    return torch.full((4, rows), float(value)).t()


def start_every_collective(rank, group):
    """Returns the works, and the tensors that they fill."""
    options, x = {"group": group, "async_op": True}, torch.full((2, 4), rank + 1.0)
    lists = [[torch.zeros(2, 4) for _ in range(2)] for _ in range(4)]
    own = [gapped(2, rank + 1) for _ in range(4)]
    single = [gapped(4), gapped(2), gapped(2), gapped(2)]
    bits, sparse = torch.tensor([1 << rank]), x.to_sparse()
    works = [
        dist.all_to_all(lists[0], [x, 2 * x], **options),
        dist.all_gather(lists[1], x, **options),
        dist.gather(x, lists[2] if rank == 0 else None, 0, **options),
        dist.all_gather_coalesced([[each] for each in lists[3]], [x], **options),
        dist.all_reduce(own[0], **options),
        dist.broadcast(own[1], 1, **options),
        dist.all_reduce_coalesced(own[2:], **options),
        dist.all_gather_single(single[0], x, **options),
        dist.scatter(single[1], [x, 2 * x] if rank == 0 else None, 0, **options),
        dist.all_reduce(bits, dist.ReduceOp.BOR, **options),
        dist.all_reduce(sparse, **options),
    ]
    return works, [lists, own, single, bits, sparse]


def is_same(got, expected):
    if isinstance(got, list):
        return all(map(is_same, got, expected))
    return (got.to_dense() if got.is_sparse else got).equal(expected.to_dense())


def test_outputs_are_filled_as_by_gloo_whatever_is_waited_for(run):
    run(waits_for_something_else, [0, 0], GLOO_SOCKET_IFNAME="lo")


def waits_for_something_else(rank):
    init(rank)
    works, expected = start_every_collective(rank, dist.new_group(backend="gloo"))
    for work in works:
        work.wait()
    laters = [
        lambda: dist.all_reduce(torch.ones(1)),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
        lambda: dist.barrier(async_op=True).wait(),
        dist.barrier,
        lambda: await_true(lambda: is_same(got[:-1], expected)),
        dist.destroy_process_group,
    ]
    for number, later in enumerate(laters):
        works, got = start_every_collective(rank, None)
        if number % 2:
            del works
        later()
        assert is_same(got[: -1 if number == 5 else None], expected), number


def test_a_dropped_work_lets_go_of_its_tensors(run):
    run(drops_works, [0, 0])


def drops_works(rank):
    init(rank)
    arrays = [np.ones(4) for _ in range(50)]
    references = [weakref.ref(array) for array in arrays]
    while arrays:
        dist.all_reduce(torch.from_numpy(arrays.pop()), async_op=True)
    await_true(lambda: all(reference() is None for reference in references))


def test_a_barrier_completes_the_receives_of_what_was_sent_before_it(run):
    run(receives_without_waiting, [0, 0, 0])


def receives_without_waiting(rank):
    init(rank)
    never = dist.irecv(torch.zeros(1), tag=99)
    for step in range(1, 13):
        rows = LARGE // 4 if step % 4 == 0 else 2
        if rank == 0:
            outs = [gapped(rows) for _ in range(4)]
            for out, src in zip(outs, [1, 2, None, None], strict=True):
                dist.irecv(out, src, tag=step % 2)
        else:
            for _ in range(2):
                dist.isend(gapped(rows, step), 0, tag=step % 2)
        dist.barrier() if step % 3 else dist.barrier(async_op=True).wait()
        assert rank or all(out.eq(step).all() for out in outs), step
    assert not never.is_completed()
    dist.barrier()


@pytest.mark.slow
def test_late_peers_get_all_that_a_rank_began_before_it_left(run):
    assert run(leaves_early, [0, 0, 0]) == ["", "", ""]


def leaves_early(rank):
    """Rank 0 leaves by the named calls, and rank 1 exits with 0. Both wait for rank 2."""
    init(rank)
    with suppress(SystemExit):
        sys.exit(1)
    pairs = [dist.new_group([early, 2]) for early in (0, 1)]
    groups = [kf.new_group([early, 2]) for early in (0, 1)]
    ramp = torch.arange(float(LARGE))
    if rank < 2:
        dist.broadcast(ramp, rank, pairs[rank], async_op=True)
        dist.broadcast(ramp + 1, rank, pairs[rank], async_op=True).get_future()
        dist.isend(ramp, 2)
        groups[rank].broadcast_async(ramp, name="late")
        kf.send_async(ramp, 2)
        kf.put(ramp, 2, queue="late")
        kf.all_reduce_async(torch.ones(2, 4), out=(out := gapped(2)))
        if rank == 0:
            kf.shutdown()
            assert out.eq(3).all()
            dist.destroy_process_group()
        raise SystemExit(0)
    time.sleep(LATE)
    assert kf.all_reduce(torch.ones(2, 4)).eq(3).all()
    for early in (0, 1):
        assert groups[early].broadcast(ramp * 0, name="late").equal(ramp)
        assert kf.recv(early).equal(ramp) and kf.get(early, queue="late").equal(ramp)
    for early in (0, 1):
        for offset in (0, 1):
            dist.broadcast(x := ramp * 0, early, pairs[early])
            assert x.equal(ramp + offset)
        dist.recv(x, early)
        assert x.equal(ramp)


def test_what_no_rank_will_take_holds_nobody_up(run):
    run(leaves_messages_behind, [0, 0])


def leaves_messages_behind(rank):
    init(rank)
    dist.isend(torch.ones(LARGE), 1 - rank, tag=1)
    dist.irecv(torch.ones(1), tag=2)
    kf.recv_async(1 - rank, timeout=0)
    handles = [kf.all_reduce_async(np.ones(1 + rank)) for _ in range(3)]
    with pytest.raises(kf.MismatchError):
        handles[0].wait()


@pytest.mark.parametrize("how", ["mismatch", "send", "put", "names", "backend", "queued", "child"])
def test_a_failure_that_nobody_heard_of_fails_the_process(run, how):
    statuses = [1, int(how in ON_BOTH)]
    assert "nobody waited for failed" in run(fails_unheard, statuses, how)[0]


def fails_unheard(rank, how):
    if how == "child":
        child = multiprocessing.get_context("fork").Process(
            target=fails_unheard, args=[rank, "put"]
        )
        child.start()
        child.join()
        raise SystemExit(child.exitcode)
    if how == "backend":
        init(rank)
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        rank or dist.isend(torch.ones(LARGE), 1)
    elif how == "queued":
        init(rank)
        time.sleep(0.2 * rank)
        dist.barrier(async_op=True).get_future()
        dist.all_reduce(torch.ones(1 + rank), async_op=True)
    elif how == "mismatch":
        kf.all_reduce_async(np.ones(1 + rank))
    elif how == "names":
        kf.barrier_async(name=str(rank))
    else:
        # On one host, so that no lane must be dialled in that time.
        os.environ.update(KUNGFU_TIMEOUT="0.3", KUNGFU_SELF_SPEC="127.0.0.1:0")
        kf.barrier(timeout=60)
        if rank == 0:
            x = np.ones(LARGE)
            kf.send_async(x, 1, timeout=60) if how == "send" else kf.put(x, 1, queue=0, timeout=60)
    if how not in ON_BOTH:
        outlive_rank_0(rank)


def test_a_rank_that_waits_to_leave_is_not_waited_for_in_a_call_that_it_lacks(run):
    run(calls_a_leaver, [1, 0])


def calls_a_leaver(rank):
    if rank == 0:
        kf.send_async(np.ones(LARGE), 1)
    else:
        with pytest.raises(kf.PeerLostError, match="rank 0 is leaving"):
            kf.barrier()
    outlive_rank_0(rank)


@pytest.mark.slow
def test_a_script_that_ends_with_an_error_keeps_its_status_and_does_not_linger(tmp_path):
    hows = {"exit": 3, "finally": 4, "backend": 5, "child": 6, "raise": 7, "interrupt": 1}
    hows["main"] = 8
    children, statuses = [], []
    for how, status in hows.items():
        (folder := tmp_path / how).mkdir()
        children += [([rank, how, status], identity(rank, [0, 0], folder)) for rank in (0, 1)]
        statuses += [status, 0]
    fork(ends_with_an_error, children, statuses, tmp_path)


def ends_with_an_error(rank, how, status):
    """Rank 1 makes no call, and stays until rank 0 has gone."""
    os.chdir(how)
    exit_before_joining = sys.exit
    if how == "child":
        arguments = [rank, ".", status]
        child = multiprocessing.get_context("fork").Process(
            None, ends_with_an_error, args=arguments
        )
        child.start()
        child.join()
        raise SystemExit(child.exitcode)
    init(rank) if how == "backend" else kf.init()
    outlive_rank_0(rank)
    if rank == 1:
        os._exit(0)  # Unloading torch would take longer than all the rest.
    if how == "backend":
        dist.barrier(async_op=True).get_future()
    else:
        kf.barrier_async()
    if how == "interrupt":
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        return atexit.register(signal.alarm, 1)
    if how in ("exit", "backend", "main"):
        exit_before_joining(status) if how == "main" else sys.exit(status)
    try:
        raise SystemExit(status)
    finally:
        if how == "finally":
            kf.shutdown()


def test_other_threads_neither_fail_nor_break_leaving(run):
    assert run(leaves_beside_threads, [0, 0]) == ["", ""]


def leaves_beside_threads(rank):
    alone = [kf.new_group([each]) for each in (0, 1)][rank]
    is_submitting, out = threading.Event(), np.zeros(1)

    def pause_before_submitting(frame, event, function):
        if event == "c_call" and function is lib.kf_submit:
            is_submitting.set()
            time.sleep(0.3)

    def submit_slowly():
        sys.setprofile(pause_before_submitting)
        alone.all_reduce_async(np.ones(1), out=out)

    threading.Thread(target=submit_slowly).start()
    is_submitting.wait()
    kf.shutdown()
    assert out == 1
    kf.init()
    (daemon := threading.Thread(target=lambda: rank or kf.barrier_async(), daemon=True)).start()
    daemon.join()
