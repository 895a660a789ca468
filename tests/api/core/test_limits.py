"""Running out of descriptors, memory and threads, and arguments that stand for too much."""

import itertools
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import kungfu as kf
from support.jobs import launch


def open_files():
    return len(os.listdir("/proc/self/fd")) - 1


def allow_files(count):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def allow_memory(nbytes):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, resource.RLIM_INFINITY))


def use_up_descriptors():
    with pytest.raises(OSError, match="Too many"):
        while True:
            os.dup(0)


def pass_too_much():
    x, million = np.ones(2), [1] * 10**6
    for call, words in [
        (lambda: kf.all_reduce(range(10**10)), "at most 67108864 numbers"),
        (lambda: kf.send(range(10**30), 0), "at most 67108864 numbers"),
        (lambda: kf.all_reduce([million] * 10**6), "at most 67108864 numbers"),
        (lambda: kf.all_reduce([[1], range(10**10)]), "differ in length"),
        (lambda: kf.all_to_all(x, splits=million), "for each of 2 ranks"),
        (lambda: kf.all_to_all(x, splits=itertools.count()), "for each of 2 ranks"),
        (lambda: kf.all_to_all(x, splits=["1"] * 10**6), "list of integers"),
        (lambda: kf.new_group(itertools.repeat(0)), "each once"),
        (lambda: kf.set_strategy(range(10**10)), "length 10000000000"),
        (lambda: kf.set_strategy("x" * 10**6), "Unknown strategy"),
        (lambda: kf.empty(itertools.repeat(1)), "at most 64 axes"),
        (lambda: kf.all_reduce(x, op="x" * 10**6), "op must be"),
        (lambda: kf.broadcast(x, root=million), "an integer"),
        (lambda: kf.barrier(timeout=million), "seconds"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words) as caught:
            call()
        assert len(str(caught.value)) < 500


def run_out(short_rank):
    rank, is_short = kf.rank(), kf.rank() == short_rank
    allow_memory(1 << 30)
    pass_too_much()

    # The message stays, for a receive that has room.
    if is_short:
        out = np.zeros(1 << 27, np.uint8)
        kf.sendrecv(0, 1 - rank, 1 - rank)
        allow_memory(1 << 24)
        for receive in (kf.recv, lambda src: kf.recv_async(src).wait()):
            with pytest.raises(MemoryError):
                receive(1 - rank)
        allow_memory(1 << 30)
        assert kf.recv(1 - rank, out=out)[-1] == 1
    else:
        kf.sendrecv(0, 1 - rank, 1 - rank)
        kf.send(np.ones(1 << 27, np.uint8), 1 - rank)

    kf.barrier()
    before = open_files()
    if is_short:
        allow_files(before + 50)
    groups = []
    for make in (lambda: kf.new_group([0, 1]), lambda: kf.split(0)):
        with pytest.raises(kf.KungFuError, match=rf"on rank {short_rank}: .* files.*ulimit -n"):
            while True:
                groups.append(make())
                assert groups[-1].all_reduce(1) == 2
    assert len(groups) >= 7 and open_files() - before <= 4 * len(groups)
    groups.pop().close()
    assert kf.new_group([0, 1]).all_reduce(rank) == 1

    # The lower rank dials a lane, and the other accepts it.
    group = groups[0]
    kf.barrier()
    if is_short:
        use_up_descriptors()
    kf.barrier()
    with pytest.raises(kf.KungFuError, match=r"limit of \d+ open files.*ulimit -n"):
        group.set_strategy("RING")
        group.all_reduce(np.ones(100_000))
    assert kf.all_reduce(1) == 2


@pytest.mark.parametrize("short_rank", [0, 1])
def test_each_limit_is_named_on_every_rank_and_spares_the_world(short_rank):
    launch(run_out, [2], short_rank)


def start_with_too_little():
    kf.all_reduce  # noqa: B018  Imports all that joining needs.
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    allow_files(open_files() + 3)
    with pytest.raises(kf.KungFuError, match="ulimit -n"):
        kf.init()
    allow_files(usual)
    allow_memory(3 << 20)
    with pytest.raises(kf.KungFuError, match=r"ulimit -v` \(now \d+ KiB"):
        kf.init()
    allow_memory(1 << 30)
    assert kf.all_reduce(3) == 3


def test_a_start_under_small_limits_names_them_and_can_be_repeated():
    launch(start_with_too_little, [1])
