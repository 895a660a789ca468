"""What happens when a GPU, NCCL or a rank fails, on the fake libraries."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import kungfu as kf
from kungfu._core import core_of, join_world
from support import fake_cuda
from support.disturbing import die_once, launch
from support.fake_cuda import FakeDeviceArray, allow, nccl_counters
from support.gpus import launch_on, own_gpu
from support.jobs import ranks, report, report_error


def add_ones(group=kf, **options):
    x = FakeDeviceArray(np.ones(1000, "float32"), delay=0)
    return group.all_reduce(x, out=x, **options)


def await_condition(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def fail_each_check():
    own_gpu()
    faults = {
        "out of luck": lambda: fake_cuda.nccl_fail("CommInitRankConfig", 2),
        "no launch": lambda: fake_cuda.nccl_fail("GroupEnd", 1),
        "no memory": lambda: fake_cuda.fail("cudaMemcpyAsync", 2),
        "wrong sums": fake_cuda.nccl_wrong_sums,
        "no answer": fake_cuda.nccl_hang_init,
    }
    assert add_ones().to_numpy()[0] == 2 and kf.nccl_use().calls == 1
    for name, cause_fault in faults.items():
        group = kf.new_group([0, 1])
        if name == "no answer":
            core_of(group).set_timeout(1)
        if kf.rank() == 1:
            cause_fault()
        for _ in range(2):
            assert (add_ones(group, timeout=30).to_numpy() == 2).all()
        assert group.nccl_use().calls == 0 and "failed its check" in group.nccl_use().problem
        group.close()
    assert nccl_counters()["unfinished"] == 0


def test_nccl_that_fails_its_check_is_named_and_left(fakes):
    lines = launch_on("fake", fakes, fail_each_check, [2]).stderr.splitlines()
    reasons = "NCCL error 2", "NCCL error 1", "CUDA error 2", "wrong sums", "within 0.5 s"
    assert len(lines) == len(reasons), lines
    for line, reason in zip(lines, reasons, strict=True):
        # Either rank may be the first to give up waiting.
        assert f"since NCCL failed its check on rank {'' if 'within' in reason else 1}" in line
        assert reason in line


def take_the_host_path(variables, reason):
    own_gpu()
    fake_cuda.nccl()
    if kf.rank() == 1:
        os.environ.update(variables)
    for _ in range(2):
        assert (add_ones().to_numpy() == 2).all()
    assert nccl_counters()["inits"] == 0
    assert kf.rank() == 0 or reason in kf.nccl_use().problem


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "reason", "warns"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, "rank 1 shares its GPU", False),
        ({"KUNGFU_NCCL": "off"}, "KUNGFU_NCCL is off", False),
        ({"FAKE_NCCL_VERSION": "22602"}, "NCCL 2.26.2 cannot be aborted safely", True),
        ({"FAKE_NCCL_VERSION": "22809"}, "different versions", True),
        ({}, "would not encrypt", False),
    ],
)
def test_all_ranks_take_the_host_path(fakes, variables, reason, warns):
    env = {} if variables else {"KUNGFU_ENCRYPT": "1"}
    errors = launch_on("fake", fakes, take_the_host_path, [1, 1], variables, reason, env=env).stderr
    assert (reason in errors) == warns and len(errors.splitlines()) == warns


def use_a_bad_gpu():
    fake_cuda.corrupt(["loads", "stores"][kf.rank()])
    for _ in range(2):
        with pytest.raises(kf.KungFuError, match="known numbers came back wrong"):
            add_ones()
    assert kf.all_reduce(1) == 2


def test_a_host_path_that_fails_its_check_raises(fakes):
    launch_on("fake", fakes, use_a_bad_gpu, [2])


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


def test_a_failed_copy_is_reported_on_every_rank(fakes):
    with ranks(fail_midway, (0, 0), env=fakes) as job:
        for rank in job:
            assert "rank 1 could not copy a GPU array" in rank.await_report("error")["text"]


def fail_after_returning(fault):
    """The kernels never start, so the ranks have a result that can never become valid."""
    own_gpu()
    add_ones().to_numpy()
    allow("kernels", 0)
    x, y = FakeDeviceArray(np.ones(3)), FakeDeviceArray(np.ones(3))
    unwaited = kf.all_reduce_async(y, out=y)
    kf.all_reduce(x, out=x, timeout=1 if fault in ("freeze", "stall") else None)
    kf.all_reduce(0)
    if kf.rank() == 1:
        if fault in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        if fault == "error":
            fake_cuda.nccl_async_error(6)
        if fault == "exit":
            raise RuntimeError("a bug in the script")
    await_condition(lambda: core_of(join_world()).engine.nccl.is_aborted)
    with pytest.raises(kf.KungFuError):
        unwaited.wait()
    # Their streams would wait for ever but for the abort, and must not go on before it.
    y.to_numpy()
    assert nccl_counters()["unfinished"] <= 1
    x.to_numpy()
    await_condition(lambda: nccl_counters()["aborts"] == 1)
    with pytest.raises(kf.KungFuError) as caught:
        kf.barrier()
    report_error(caught.value)


@pytest.mark.parametrize(
    ("fault", "kind", "text", "blamed"),
    [
        ("kill", "PeerLostError", "rank 1 was lost", [1]),
        ("error", "PeerLostError", "rank 1 had NCCL fail", [1]),
        ("exit", "PeerLostError", "rank 1 left before its GPU had finished", [1]),
        ("freeze", "CollectiveTimeoutError", "for rank 1, which has stopped answering", [1]),
        ("stall", "CollectiveTimeoutError", "timed out after 1 s for a GPU", []),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_cannot_finish_is_aborted(fakes, fault, kind, text, blamed):
    with ranks(fail_after_returning, (0, 0), fault, env=fakes) as job:
        error = job[0].await_report("error")
        assert (error["type"], error["ranks"]) == (kind, blamed) and text in error["text"], error
        assert "the results of 1 call(s) on the GPU are garbage" in job[0].output
        job[0].succeed()


def end_with_garbage():
    own_gpu()
    add_ones().to_numpy()
    if kf.rank() == 1:
        allow("kernels", 0)
    x = add_ones()
    kf.all_reduce(0)
    if kf.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    x.to_numpy()


def test_a_script_that_ends_after_an_abort_fails(fakes):
    with ranks(end_with_garbage, (0, 0), env=fakes) as job:
        assert job[0].process.wait(60) == 1
        assert "PeerLostError" in job[0].output and "rank 1 was lost" in job[0].output


def lose_a_subgroups_result():
    own_gpu()
    pair = kf.new_group([0, 1])
    add_ones(pair).to_numpy()
    allow("kernels", 0)
    add_ones(pair, timeout=1)
    with pytest.raises(kf.CollectiveTimeoutError, match="for a GPU"):
        kf.barrier()
    kf.barrier()
    allow("kernels")
    assert (add_ones().to_numpy() == 2).all()


@pytest.mark.slow
def test_any_barrier_tells_of_garbage_once(fakes):
    launch_on("fake", fakes, lose_a_subgroups_result, [2])


def lag_behind_a_failure():
    """Rank 1's launch waits for its turn, since another group connects. Rank 0's NCCL fails."""
    own_gpu()
    failing, connecting = kf.new_group([0, 1]), kf.new_group([1, 2])
    if failing:
        add_ones(failing).to_numpy()
        allow("kernels", 0)
    kf.barrier()
    if connecting:
        fake_cuda.nccl_hang_init()
        core_of(connecting).set_timeout(3)
        handle = connecting.all_reduce_async(y := FakeDeviceArray(np.ones(4)), out=y, timeout=60)
        await_condition(lambda: nccl_counters()["inits"] == 1 + bool(failing))
    kf.all_reduce(0)
    if failing:
        with pytest.raises(kf.KungFuError, match="rank 0 had NCCL fail"):
            add_ones(failing, timeout=60)
            fake_cuda.nccl_async_error(0 if kf.rank() else 6)
            kf.barrier()
    if connecting:
        assert handle.wait().to_numpy()[0] == 2


@pytest.mark.slow
def test_a_rank_that_has_yet_to_launch_stops_too(fakes):
    launch_on("fake", fakes, lag_behind_a_failure, [3], timeout=40)


def block_the_loop():
    own_gpu()
    add_ones().to_numpy()
    released = threading.Event()
    kf.on_control("block", lambda rank, data: released.wait(60))
    kf.barrier()
    kf.send_control(1 - kf.rank(), "block", b"")
    if kf.rank() == 1:
        allow("kernels", 0)
    add_ones(timeout=1).to_numpy()
    released.set()
    with pytest.raises(kf.KungFuError, match="timed out") as caught:
        kf.barrier()
    report_error(caught.value)


@pytest.mark.slow
def test_a_deadline_holds_while_the_loop_is_blocked(fakes):
    with ranks(block_the_loop, (0, 0), env=fakes) as job:
        job[0].await_report("error")


def state_with_own_copies():
    from kungfu.horovod.torch.elastic import State

    class OwnCopies(State):
        total, sizes = 0.0, ()

        def save(self):
            self.kept = self.total, self.sizes

        def restore(self):
            self.total, self.sizes = self.kept

        def sync(self):
            pass

    return OwnCopies()


def train_elastically(folder, has_own_copies):
    state = state_with_own_copies() if has_own_copies else kf.elastic.State(total=0.0, sizes=())
    sizes = []

    @kf.elastic.run
    def train(state):
        sizes.append(kf.size())
        while len(state.sizes) < 4:
            is_doomed = len(state.sizes) == 2 and kf.size() == 3
            if is_doomed and kf.rank() == 0:
                allow("kernels", 0)
            x = add_ones()
            kf.all_reduce(0)
            if is_doomed:
                die_once(folder, "once", 0)
            state.total += float(x.to_numpy()[0])  # garbage, in the step that is doomed
            state.sizes += (kf.size(),)
            state.commit()

    train(state)
    assert (state.total, state.sizes, sizes) == (10, (3, 3, 2, 2), [3, 2])
    counts = nccl_counters()
    assert (counts["inits"], counts["aborts"], counts["unfinished"]) == (2, 1, 0)
    Path(folder, "passed").touch()


@pytest.mark.slow
@pytest.mark.parametrize("has_own_copies", [False, True])
def test_an_elastic_job_commits_no_garbage(has_own_copies, fakes, tmp_path, monkeypatch):
    for name, value in fakes.items():
        monkeypatch.setenv(name, value)
    launch(train_elastically, ["-np", "3", "-min-np", "2"], str(tmp_path), has_own_copies)
    assert (tmp_path / "passed").exists()
