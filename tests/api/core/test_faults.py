"""What the other ranks see when one is killed, leaves, freezes, is slow or is interrupted."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import kungfu as kf
from support.jobs import ranks, report, report_error

LINKS = {
    "shared memory": ((0, 0, 0), {}),
    "rings": ((0, 0, 0), {"KUNGFU_ALLREDUCE_STRATEGY": "RING"}),
    "unix": ((0, 0, 0), {"KUNGFU_SHARED_MEMORY": "0"}),
    "tcp": ((0, 1, 2), {}),
    "mixed": ((0, 1, 1), {}),
}
on_every_link = pytest.mark.parametrize(("hosts", "env"), LINKS.values(), ids=LINKS)


def every_call(group, length=300_000):
    x = np.ones((group.size(), length), "float32")
    shared = kf.empty(length)
    return {
        "all_reduce": lambda: group.all_reduce(x),
        "small all_reduce": lambda: group.all_reduce(x[0, :1]),
        "shared all_reduce": lambda: group.all_reduce(shared, op="max", out=shared),
        "named all_reduce": lambda: group.all_reduce_async(x, name="a").wait(),
        "grouped_all_reduce": lambda: group.grouped_all_reduce([x, 1]),
        "reduce": lambda: group.reduce(x),
        "reduce_scatter": lambda: group.reduce_scatter(x),
        "broadcast": lambda: group.broadcast(x),
        "all_gather": lambda: group.all_gather(x, concat=True),
        "gather": lambda: group.gather(x),
        "scatter": lambda: group.scatter(x),
        "all_to_all": lambda: group.all_to_all(x),
        "barrier": group.barrier,
        "consensus": lambda: group.consensus(b""),
        "broadcast_object": lambda: group.broadcast_object(x),
        "all_gather_object": lambda: group.all_gather_object(1),
    }


def in_every_call_at_once(act):
    """Runs `act(name, call)` on a thread and a group for each call, so that one fault meets all."""
    names = list(every_call(kf))
    calls = {name: every_call(kf.new_group(range(kf.size())))[name] for name in names}
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(act, calls, calls.values()))


def call_until_lost(victim_calls):
    def act(name, call):
        call()
        if kf.rank() == 2 and not victim_calls:
            return
        try:
            report("calling")
            while True:
                call()
                time.sleep(0.05)
        except kf.KungFuError as error:
            report_error(error)
        with pytest.raises(kf.PeerLostError):
            call()

    in_every_call_at_once(act)
    report("leaving")


def await_reports(rank, event, count):
    deadline = time.monotonic() + 60
    while len(rank.reports(event)) < count:
        assert time.monotonic() < deadline and rank.process.poll() is None, rank.output
        time.sleep(0.02)


def expect_errors(survivors, kind, culprit, since, within, count=1):
    for survivor in survivors:
        survivor.succeed()
        errors = survivor.reports("error")
        assert len(errors) == count, survivor.output
        for error in errors:
            assert (error["type"], error["ranks"]) == (kind, [culprit]), error
            assert f"rank {culprit}" in error["text"]
            assert error["time"] - since < within


@on_every_link
@pytest.mark.alone
def test_a_killed_rank_is_named_within_a_second(hosts, env):
    with ranks(call_until_lost, hosts, True, env=env) as job:
        for rank in job:
            await_reports(rank, "calling", 16)
        killed = time.monotonic()
        job[2].process.kill()
        expect_errors(job[:2], "PeerLostError", 2, killed, 1, count=16)


@pytest.mark.slow
@on_every_link
@pytest.mark.alone
def test_a_rank_that_exits_without_calling_is_named_within_a_second(hosts, env):
    with ranks(call_until_lost, hosts, False, env=env) as job:
        left = job[2].await_report("leaving")["time"]
        expect_errors(job[:2], "PeerLostError", 2, left, 1, count=16)
        job[2].succeed()


def reduce_until_lost():
    x = np.ones(1000)
    kf.barrier()
    report("calling")
    try:
        while True:
            kf.all_reduce(x, op="max", out=x)
            time.sleep(0.01)
    except kf.KungFuError as error:
        report_error(error)


@pytest.mark.alone
@pytest.mark.slow
def test_a_loss_is_relayed_to_ranks_with_no_connection_to_it():
    with ranks(reduce_until_lost, range(8)) as job:
        for rank in job:
            rank.await_report("calling")
        killed = time.monotonic()
        job.pop(5).process.kill()
        expect_errors(job, "PeerLostError", 5, killed, 1)


def reduce_among_strangers(done_file):
    x, turns = np.ones(100_000), 0
    while not kf.all_reduce(Path(done_file).exists(), op="max"):
        assert (kf.all_reduce(x) == 2).all()
        turns += 1
        if turns == 1:
            report("calling")


def test_strangers_during_start_up_and_calls_change_nothing(tmp_path):
    with (
        ranks(reduce_among_strangers, (0, 1), str(tmp_path / "done")) as job,
        ExitStack() as silent,
    ):
        processes, visits = [psutil.Process(rank.process.pid) for rank in job], 0
        while visits < 20:
            is_calling = bool(job[0].reports("calling"))
            assert all(rank.process.poll() is None for rank in job)
            for own in (own for process in processes for own in process.net_connections()):
                if own.status == psutil.CONN_LISTEN:
                    silent.enter_context(socket.create_connection(own.laddr, 10))
                    for data in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64):
                        with socket.create_connection(own.laddr, 10) as stranger:
                            stranger.sendall(data)
            visits += is_calling
            time.sleep(0.02)
        assert all(process.memory_info().rss < 200 << 20 for process in processes)
        (tmp_path / "done").touch()
        for rank in job:
            rank.succeed()


def freeze_a_writer():
    """Rank 1 is nearly always inside a call, in which it writes into the array of rank 0."""
    doomed, pids = kf.new_group([0, 1]), kf.all_gather(os.getpid())
    pools = [kf.empty(16 << 20, "int32") for _ in range(2)]
    for pool in pools:
        pool[:] = 1
    x, other = pools[0][1000 + kf.rank() :][: 15 << 20], pools[1][: 15 << 20]
    for array in (x, other):
        doomed.all_reduce(array, op="max", out=array)
    if kf.rank() == 0:
        threading.Timer(0.1, os.kill, [pids[1], signal.SIGSTOP]).start()
    with pytest.raises(kf.KungFuError):
        while True:
            doomed.all_reduce(x, op="max", out=x, timeout=None if kf.rank() else 0.5)
    x[:] = -1 - kf.rank()
    os.kill(pids[1], signal.SIGCONT)
    kf.barrier()
    assert (x == -1 - kf.rank()).all()
    assert pools[0].sum() == (1 << 20) + x.sum()
    if not (child := os.fork()):
        is_whole = (x == x[0]).all()
        x[:] = 5
        os._exit(not is_whole)
    assert os.waitpid(child, 0)[1] == 0 and (x == -1 - kf.rank()).all()
    for array, total in (x, -3), (other, 2):
        assert (kf.all_reduce(array, out=array) == total).all()


def freeze_between_shared_calls():
    """Rank 0 may give up in the call after the one that rank 1 has all but finished."""
    pids = kf.all_gather(os.getpid())
    for delay in range(8):
        group, arrays = kf.new_group([0, 1]), [kf.empty(1 << 18, "int32") for _ in range(100)]
        freezing = threading.Timer(0.003 + delay / 2000, os.kill, [pids[1], signal.SIGSTOP])
        if kf.rank() == 0:
            freezing.start()
        timeout = 1000 if kf.rank() else 0.1
        for handle in [group.all_reduce_async(x, out=x, timeout=timeout) for x in arrays]:
            with suppress(kf.KungFuError):
                handle.wait()
        if kf.rank() == 0:
            freezing.join()
            os.kill(pids[1], signal.SIGCONT)
        kf.barrier(timeout=30)
        group.close()


@pytest.mark.parametrize("script", [freeze_a_writer, freeze_between_shared_calls])
def test_a_rank_that_was_frozen_in_a_shared_call_neither_writes_nor_hangs(script):
    with ranks(script, (0, 0)) as job:
        for rank in job:
            rank.succeed()


def wait_for_a_frozen_rank():
    everyone_is_ready = threading.Barrier(len(every_call(kf)))

    def act(name, call):
        call()
        if everyone_is_ready.wait() == 0:
            kf.barrier(timeout=60)
            if kf.rank() == 2:
                # A signal to the process goes to its main thread, and this one would run on.
                signal.raise_signal(signal.SIGSTOP)
        everyone_is_ready.wait()
        try:
            call()
        except kf.KungFuError as error:
            report_error(error)

    in_every_call_at_once(act)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["shared memory", "rings", "tcp"])
def test_a_frozen_rank_is_named_in_one_warning_and_then_a_timeout(link):
    hosts, env = LINKS[link]
    env = env | {"KUNGFU_STALL_WARNING": "4s", "KUNGFU_TIMEOUT": "6s", "KUNGFU_LINK_TIMEOUT": "2s"}
    with ranks(wait_for_a_frozen_rank, hosts, env=env) as job:
        expect_errors(job[:2], "CollectiveTimeoutError", 2, time.monotonic(), 60, count=16)
        for rank in job[:2]:
            assert rank.output.count("has waited 4 s for rank 2, which has not made") == 16


def be_slow():
    x = np.ones(8_000_000)
    kf.barrier()
    if kf.rank() == 1:
        # PyDLL keeps the GIL, for longer than a dark link would be put up with.
        ctypes.PyDLL(None).sleep(5)
    started, used = time.monotonic(), time.process_time()
    kf.barrier()
    if kf.rank() != 1:
        report("waited", load=(time.process_time() - used) / (time.monotonic() - started))
    handle = kf.all_reduce_async(x, out=x)
    if kf.rank() == 1:
        ctypes.PyDLL(None).sleep(1)
    handle.wait()
    assert (x == 3).all()
    used = time.process_time()
    time.sleep(1)
    report("idled", load=time.process_time() - used)


@pytest.mark.slow
@pytest.mark.alone
def test_a_rank_that_holds_the_gil_is_not_dead_and_waiting_for_it_is_cheap():
    with ranks(be_slow, (0, 1, 1), env={"KUNGFU_LINK_TIMEOUT": "2s"}) as job:
        for rank in job:
            rank.succeed()
            assert rank.await_report("idled")["load"] < 0.02
        assert job[0].await_report("waited")["load"] < 0.02
        assert job[2].await_report("waited")["load"] < 0.02


def be_interrupted():
    x = np.full(300_000, kf.rank() + 1.0)
    kf.all_reduce(x)
    handles = []
    waits = [
        lambda: kf.all_reduce(x),
        lambda: kf.broadcast(x),
        lambda: handles.append(kf.all_reduce_async(x)) or handles[0].wait(),
        lambda: kf.recv(1, name="never"),
    ]
    if kf.rank() == 0:
        for wait in waits:
            with pytest.raises(KeyboardInterrupt):
                report("waiting")
                wait()
            report("interrupted")
        kf.send(1, 1, name="go")
        assert (handles[0].wait() == 3).all()
    else:
        kf.recv(0, name="go")
        assert [wait()[0] for wait in waits[:3]] == [3, 1, 3]
    assert kf.all_reduce(10 + kf.rank()) == 21


@pytest.mark.alone
@pytest.mark.parametrize("hosts", [(0, 0), (0, 1)], ids=str)
def test_ctrl_c_ends_a_wait_at_once_and_spoils_no_later_call(hosts):
    with ranks(be_interrupted, hosts) as job:
        for turn in range(1, 5):
            await_reports(job[0], "waiting", turn)
            time.sleep(0.2)
            sent = time.monotonic()
            job[0].process.send_signal(signal.SIGINT)
            await_reports(job[0], "interrupted", turn)
            assert job[0].reports("interrupted")[-1]["time"] - sent < 0.5
        for rank in job:
            rank.succeed()


def refuse_in_child():
    x = np.ones(3)
    for call in (lambda: kf.all_reduce(x), kf.barrier, lambda: kf.send(x, 0), kf.init):
        with pytest.raises(kf.KungFuError, match="forked"):
            call()
    kf.shutdown()


def fork_children():
    import torch

    x = np.ones(3)
    for method in ("fork", "forkserver", "spawn"):
        loader = torch.utils.data.DataLoader(
            range(8),
            batch_size=2,
            num_workers=2 - (method != "fork"),
            multiprocessing_context=method,
        )
        assert [kf.all_reduce(batch).sum() for batch in loader] == [2, 10, 18, 26]
    kf.all_reduce(x)
    if (child := os.fork()) == 0:
        refuse_in_child()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert kf.sendrecv(kf.rank(), 1 - kf.rank(), 1 - kf.rank()) == 1 - kf.rank()
    if kf.rank() == 1:
        if (child := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        report("forked", child=child)
    reduce_until_lost()


@pytest.mark.slow
@pytest.mark.alone
def test_forked_children_neither_end_a_session_nor_hide_a_death():
    with ranks(fork_children, (0, 1)) as job:
        child = job[1].await_report("forked", timeout=100)["child"]
        try:
            job[0].await_report("calling")
            killed = time.monotonic()
            job[1].process.kill()
            expect_errors(job[:1], "PeerLostError", 1, killed, 1)
            assert Path(f"/proc/{child}").exists()
        finally:
            os.kill(child, signal.SIGKILL)


def finish_at_different_times():
    x = np.ones(5_000_000)
    # The root neither waits for its call nor stays.
    handle = kf.broadcast_async(x * (kf.rank() == 0))
    if kf.rank() != 0:
        assert (handle.wait() == 1).all()
        time.sleep(1)


@pytest.mark.parametrize("hosts", [(0, 0), (0, 1, 1)], ids=str)
def test_a_healthy_job_ends_quietly_without_shutdown(hosts):
    with ranks(finish_at_different_times, hosts) as job:
        for rank in job:
            rank.succeed()
            assert rank.output == ""
