"""kf.launch, from scripts with no guard. This module is such a script's `__main__` too."""

import asyncio
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO

import numpy as np
import psutil
import pytest

import kungfu as kf
from kungfu.native.system_calls import pidfd_open
from support.jobs import job_environment

SCALE = 2


def start(name, **options):
    """Runs a function of this file in a script, whose definitions no rank can import."""
    env = job_environment()
    del env["OMP_NUM_THREADS"]
    command = [sys.executable, "-P", __file__, name]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, **options)


@pytest.mark.parametrize(
    "name", ["results", "errors", "exits", pytest.param("with_torch", marks=pytest.mark.slow)]
)
def test_a_script(name):
    with start(name, stderr=subprocess.STDOUT) as script:
        try:
            output = script.communicate(timeout=110)[0]
        finally:
            script.kill()
    assert (script.returncode, output) == (0, "")


@dataclass
class Point:
    x: int

    def scaled(self):
        return self.x * SCALE


def results():
    global SCALE
    offset = 100

    def work(base):
        rank = kf.rank()
        print("from", rank, "é")
        kf.barrier()
        os.write(2, b"no end")
        points = kf.all_gather_object(Point(base + offset + rank))
        large = np.full(1 << 22, rank)
        return points[rank], points[0].scaled(), large, os.environ["OMP_NUM_THREADS"], sys.argv

    async def in_a_loop():
        return kf.launch(work, 3, args=(10,))

    assert kf.all_reduce(np.ones(1)) == 1
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        returned = asyncio.run(in_a_loop())
    assert sorted(out.getvalue().splitlines()) == [f"from {rank} é" for rank in range(3)]
    assert err.getvalue() == "no end" * 3
    for rank, (point, scaled, large, threads, argv) in enumerate(returned):
        assert (point, scaled, argv) == (Point(110 + rank), 220, sys.argv)
        assert large.shape == (1 << 22,) and (large == rank).all()
        assert 1 <= int(threads) <= max(1, len(os.sched_getaffinity(0)) // 3)
    SCALE = 3
    assert Point(1).scaled() == 3, "the class has lost the script's globals"
    assert kf.size() == 1


class OddError(Exception):
    """Pickle can neither store one nor call its constructor."""

    def __init__(self, step, reason):
        super().__init__(f"step {step}: {reason}")
        self.step, self.lock = step, threading.Lock()


def errors():
    def fail_late():
        if kf.rank() == 1:
            kf.shutdown()
            time.sleep(0.5)  # so that its victim fails first
            raise OddError(7, "on purpose")
        try:
            kf.barrier() if kf.rank() == 0 else signal.pause()
        except kf.PeerLostError as error:
            raise RuntimeError("training failed") from error

    with pytest.raises(OddError) as caught:
        kf.launch(fail_late, 3)
    error = caught.value
    assert (str(error), error.step, error.rank) == ("step 7: on purpose", 7, 1)
    [note] = error.__notes__
    assert "rank 1" in note and "in fail_late" in note and "raise OddError(7" in note
    with pytest.raises(FileNotFoundError) as caught:
        kf.launch(open, 1, ["no such file"])
    assert caught.value.filename == "no such file"
    with pytest.raises(TypeError, match=r"result of fn cannot be pickled.*lock"):
        kf.launch(lambda: [bytes(1 << 20), threading.Lock()], 1)


def exits():
    def on_rank_1(action):
        return action() if kf.rank() == 1 else kf.barrier()

    for action, kind, message in [
        (lambda: os.kill(os.getpid(), 9), kf.KungFuError, "rank 1 was killed by signal 9"),
        (lambda: sys.exit(3), kf.KungFuError, "rank 1 exited with status 3"),
        (lambda: None, kf.PeerLostError, "rank 1"),
    ]:
        with pytest.raises(kind, match=message):
            kf.launch(on_rank_1, 2, [action])
    assert kf.launch(lambda: kf.rank() or sys.exit(), 2) == [None, 1]


def with_torch():
    import torch
    import torch.distributed as dist

    class Net(torch.nn.Linear):
        def loss(self, x):
            return self(x).square().mean()

        def forward(self, x):
            return super().forward(x).tanh()

    def gradient(fails):
        dist.init_process_group("kungfu")
        assert (dist.get_rank(), dist.get_world_size()) == (kf.rank(), 2)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        try:
            if fails and kf.rank() == 1:
                raise KeyError("on purpose")
            parallel(x[kf.rank()]).square().mean().backward()
        finally:
            dist.destroy_process_group()
            time.sleep(0.5 * fails * kf.rank())  # so that its victim fails first
        return model.weight.grad

    model, x = Net(256, 256), torch.randn(2, 256, 256)
    [expected] = torch.autograd.grad(model.loss(x), model.weight)
    torch.testing.assert_close(kf.launch(gradient, 2, [False]), [expected] * 2)
    with pytest.raises(KeyError, match="on purpose"):
        kf.launch(gradient, 2, [True])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_and_their_children_end_with_the_caller(number):
    with start("waits") as script:
        try:
            pids = [int(pid) for _ in range(2) for pid in script.stdout.readline().split()]
            processes = list(map(pidfd_open, pids))
            script.send_signal(number)
            assert script.wait(30) == (0 if number == signal.SIGINT else -number)
        finally:
            script.kill()
    assert len(processes) == 4
    for process in processes:
        assert select.select([process], [], [], 30)[0]
        os.close(process)


def waits():
    def wait():
        print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
        time.sleep(100)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        kf.launch(wait, 2)


def test_a_module_that_launches_on_import_does_not_start_ranks_without_end(tmp_path, monkeypatch):
    text = "import kungfu, os\ndef f(): pass\nif len(os.environ['DEPTH']) < 3:\n"
    text += "    os.environ['DEPTH'] += '.'\n    kungfu.launch(f, 1)\n"
    (tmp_path / "launches.py").write_text(text)
    monkeypatch.setenv("DEPTH", "")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kf.KungFuError, match=r"calls launch\(\) when it is imported"):
        import launches  # noqa: F401


def test_bad_arguments():
    for arguments, kind, message in [
        ((2, print), TypeError, "fn must be a function"),
        ((print, 0), ValueError, "n is 0"),
        ((print, 2.0), TypeError, "number of ranks"),
        ((print, 2, "ab"), TypeError, "args must be a tuple"),
        ((print, 2, [threading.Lock()]), TypeError, "cannot get fn.*lock"),
    ]:
        with pytest.raises(kind, match=message):
            kf.launch(*arguments)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    assert psutil.Process().children() == []
    assert not [x for x in os.scandir("/proc/self/fd") if "kungfu-report" in os.path.realpath(x)]
