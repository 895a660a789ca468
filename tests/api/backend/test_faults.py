"""How the backend's groups form without a launcher, and how they fail and end."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import kungfu as kf
from support.forking import fork
from support.namespaces import bridged_hosts


@pytest.fixture
def run(tmp_path):
    """Returns the output of each rank, having checked its exit status."""

    def run(scenario, statuses, *arguments):
        size = len(statuses)
        children = [([rank, size, *arguments], {}) for rank in range(size)]
        return fork(scenario, children, statuses, tmp_path)

    return run


def init(rank, size, **options):
    url = f"file://{os.getcwd()}/store"
    dist.init_process_group("kungfu", url, rank=rank, world_size=size, **options)


def assert_sums(size, group=None):
    dist.all_reduce(x := torch.ones(1), group=group)
    assert x.item() == size


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_each_init_method_again_and_again(run):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        outputs = run(init_methods, [0, 0], reserved.getsockname()[1])
    # Where Triton is installed, it reports the objects that the forking server has frozen.
    assert [output.partition("nanobind: leaked")[0] for output in outputs] == ["", ""]


def init_methods(rank, size, port):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    own_store = dist.FileStore("own", size)
    ways = [{"init_method": f"tcp://127.0.0.1:{port}"}, {}, {"store": own_store}]
    descriptors = []
    for way in [*ways, *ways, {"init_method": f"file://{os.getcwd()}/store"}]:
        dist.init_process_group("kungfu", rank=rank, world_size=size, **way)
        assert dist.group.WORLD.layout.most_members == 2
        assert_sums(size)
        assert_sums(size, dist.new_group())
        dist.destroy_process_group()
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[5] <= descriptors[2] + 2  # The store's server may still hold a client.
    dist.init_process_group("gloo", store=own_store, rank=rank, world_size=size)
    assert_sums(size, dist.new_group(backend="kungfu"))
    assert kf.size() == 1
    dist.destroy_process_group()


def test_hosts_find_their_addresses_from_the_store(run):
    with bridged_hosts(2) as hosts:
        run(on_hosts, [0, 0, 0], [hosts[0].namespace] * 2 + [hosts[1].namespace], hosts[0].address)


def on_hosts(rank, size, namespaces, first):
    import ctypes

    with open(f"/run/netns/{namespaces[rank]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    master = first if rank else "127.0.0.1"
    dist.init_process_group("kungfu", f"tcp://{master}:29500", rank=rank, world_size=size)
    assert dist.group.WORLD.layout.hosts == (0, 0, 1)
    assert_sums(size)


def test_a_child_of_multiprocessing_leaves_in_good_order(run):
    run(spawned, [0])


def spawned(rank, size):
    torch.multiprocessing.start_processes(sends_and_returns, nprocs=3, start_method="fork")


def sends_and_returns(rank):
    """A receive from any rank outlasts those that leave, until the last one has."""
    init(rank, 3)
    if rank == 2:
        time.sleep(0.6)
    if rank != 0:
        return dist.send(torch.ones(1), 0)
    assert {dist.recv(torch.zeros(1)) for _ in range(2)} == {1, 2}
    with pytest.raises(kf.PeerLostError, match="every other rank has left"):
        dist.recv(torch.zeros(1))


@pytest.mark.parametrize(("how", "status"), [("killed", -signal.SIGKILL), ("runs out", 0)])
def test_ddp_names_the_rank_that_is_gone(run, how, status):
    for output in run(loses_a_rank, [1, 1, status], how)[:2]:
        assert "PeerLostError" in output and "rank 2" in output


def loses_a_rank(rank, size, how):
    init(rank, size)
    layers = torch.nn.Sequential(*(torch.nn.Linear(50, 50) for _ in range(4)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    for step in range(5):
        if rank == 2 and step == 3:
            return die() if how == "killed" else None
        model(torch.ones(50)).sum().backward()


def test_ddp_raises_when_ranks_disagree(run):
    for output in run(disagrees, [1, 1]):
        assert "MismatchError" in output and "rank 1 called barrier" in output


def disagrees(rank, size):
    init(rank, size)
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    dist.barrier() if rank else model(torch.ones(2)).sum().backward()


def test_every_form_raises_for_a_lost_rank_whose_child_lives(run):
    run(every_form, [0, -signal.SIGKILL])


def every_form(rank, size):
    init(rank, size)
    if not (child := os.fork()):
        with pytest.raises(kf.KungFuError, match="forked"):
            dist.barrier()
        return dist.destroy_process_group()
    assert os.waitpid(child, 0)[1] == 0
    assert_sums(size)
    if rank == 1:
        if not os.fork():
            signal.alarm(50)
            await_file("noticed")
            os._exit(0)
        await_file("posted")
        die()
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
    future = works[1].get_future()
    works += [dist.barrier(async_op=True), dist.irecv(torch.ones(1), 1), dist.irecv(torch.ones(1))]
    works.append(dist.isend(torch.ones(1 << 22), 1))
    Path("posted").touch()
    for wait in [*(work.wait for work in works), dist.barrier]:
        with pytest.raises(kf.PeerLostError) as caught:
            wait()
        assert caught.value.ranks == (1,)
    with pytest.raises(RuntimeError, match="PeerLostError"):
        future.wait()
    Path("noticed").touch()
    dist.destroy_process_group()


def test_timeouts_name_the_missing_rank(run):
    run(times_out, [0, 0])


def times_out(rank, size):
    init(rank, size)
    brief = timedelta(seconds=0.3)
    groups = [dist.new_group() for _ in range(3)]
    groups[0].set_timeout(brief)
    dist.distributed_c10d._set_pg_timeout(brief, groups[1])
    if rank == 1:
        return await_file("done")
    for call in [
        lambda: dist.recv(torch.ones(1), 1, groups[0]),
        lambda: dist.all_reduce(torch.ones(1), group=groups[0]),
        lambda: groups[2].monitored_barrier(brief),
        lambda: dist.new_group(timeout=brief),
    ]:
        with pytest.raises(kf.CollectiveTimeoutError, match="rank 1") as caught:
            call()
        assert caught.value.ranks == (1,)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.3 s for rank 1"):
        dist.all_reduce(torch.ones(1), group=groups[1], async_op=True).get_future().wait()
    alone = dist.new_group([0], timeout=timedelta(seconds=1))
    with pytest.raises(kf.CollectiveTimeoutError, match="after 1 s"):
        alone.recv([torch.ones(1)], 0, 0).wait()
    Path("done").touch()


def test_a_callback_that_waits_for_a_later_call_times_out(run):
    assert "On rank 0, a future's callback has held up" in run(waits_in_a_callback, [0, 0])[0]


def waits_in_a_callback(rank, size):
    os.environ["KUNGFU_STALL_WARNING"] = "0.1"
    init(rank, size)
    group, later = dist.new_group(), torch.futures.Future()
    if rank == 1:  # Late, so that rank 0 attaches its callbacks before their calls end.
        dist.barrier()
        assert_sums(size, group)
        with pytest.raises(kf.CollectiveTimeoutError, match="on rank 0, a future's callback"):
            dist.barrier(group)
    else:
        futures = [dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()]
        futures += [dist.barrier(group, async_op=True).get_future() for _ in range(2)]
        chains = [future.then(lambda _: later.wait().wait()) for future in futures[:2]]
        later.set_result(futures[2])
        group.set_timeout(timedelta(seconds=0.2))  # The calls themselves keep the longer one.
        dist.barrier()
        for future in (*chains, futures[2]):
            with pytest.raises(RuntimeError, match="must not wait for a later call"):
                future.wait()
    assert_sums(size)


def test_a_stuck_callback_holds_up_neither_its_own_work_nor_an_abort(run):
    run(stuck_callbacks, [0, 0])


def stuck_callbacks(rank, size):
    init(rank, size)
    waited, aborted = dist.new_group(), dist.new_group()
    if rank == 1:
        for group in (waited, aborted):
            dist.barrier()
            dist.barrier(group)
        return dist.barrier()
    work, released = dist.barrier(waited, async_op=True), threading.Event()
    chain = work.get_future().then(lambda _: released.wait())
    waited.set_timeout(timedelta(seconds=0.2))
    dist.barrier()
    assert work.wait() and not chain.done()
    released.set()
    assert chain.wait()
    with pytest.raises(kf.CollectiveTimeoutError, match="a future's callback"):
        dist.barrier(waited)

    first, later = (dist.barrier(aborted, async_op=True).get_future() for _ in range(2))
    chain = first.then(lambda _: later.wait())
    dist.barrier()
    first.wait()
    aborted.abort()
    assert chain.done()
    with pytest.raises(RuntimeError):
        chain.wait()
    dist.barrier()


@pytest.mark.parametrize(("how", "status"), [("raises", 1), ("interrupted", -signal.SIGINT)])
def test_a_script_ends_cleanly_with_calls_open(run, how, status):
    _, other = run(ends_with_calls_open, [status, 1], how)
    assert "PeerLostError" in other and "rank 0" in other


def ends_with_calls_open(rank, size, how):
    init(rank, size)
    other = dist.new_group()
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    dist.irecv(torch.ones(1), 1).get_future()
    dist.all_reduce(torch.ones(1), group=other, async_op=True)
    for _ in range(3):
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda done: done.value())
    if how == "interrupted":
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        dist.barrier()
    raise ValueError("a mistake in the script")


def test_a_torch_that_refuses_the_backend_can_still_be_imported(caplog):
    with mock.patch.object(dist.Backend, "register_backend", side_effect=TypeError("no devices")):
        entry_points(group="torch.backends")["kungfu"].load()()
    assert "refused the kungfu backend: TypeError('no devices')" in caplog.text


def test_a_torch_that_is_too_old_is_refused():
    with mock.patch.object(torch, "__version__", type(torch.__version__)("2.6.0")):
        with pytest.raises(ImportError, match=r"needs torch 2\.7 or later, but this is 2\.6\.0"):
            dist.init_process_group("kungfu", store=dist.HashStore(), rank=0, world_size=1)


def test_the_entry_point_may_come_before_torch_and_leaves_gloo_alone():
    script = (
        "import sys, importlib.metadata as metadata\n"
        "entry = metadata.entry_points(group='torch.backends')['kungfu']\n"
        "assert entry.load() and 'torch' not in sys.modules\n"
        "import torch.distributed as dist\n"
        "assert [n for n in sys.modules if 'kungfu.' in n] == [entry.module]\n"
        "assert dist.is_backend_available('kungfu')\n"
        "dist.init_process_group('cpu:gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "assert dist.group.WORLD.name() == 'gloo'"
    )
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-P", "-c", script], env=env, check=True, timeout=60)
