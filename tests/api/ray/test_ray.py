"""kungfu.ray on a real Ray, which has a network namespace to itself."""

import os
import signal
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from support import require
from support.jobs import job_environment, rank_command
from support.local_ray import local_ray
from support.namespaces import bridged_hosts
from support.services import wait_until


def check_results(run):
    def work(base, *, scale):
        import numpy as np

        import kungfu as kf

        total = kf.all_reduce(np.array([base + kf.rank()]))
        return kf.rank(), kf.local_size(), int(total[0]) * scale, os.environ["COLOUR"]

    results = run(work, 3, args=[10], kwargs={"scale": 2}, env={"COLOUR": "red"})
    assert results == [(rank, 3, 66, "red") for rank in range(3)]


def check_replacement(run, folder):
    def work():
        import numpy as np

        import kungfu as kf

        @kf.elastic.run
        def train(state):
            state.sizes.append(kf.size())
            while state.sizes != [2, 1, 2]:
                state.total += kf.all_reduce(np.ones(1), op="avg")
                state.step += 1
                if state.step == 3 and kf.rank() == 0 and not Path(folder, "died").exists():
                    Path(folder, "died").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                state.commit()
                time.sleep(0.02)
            return state.step, state.total[0]

        return train(kf.elastic.State(step=0, total=np.zeros(1), sizes=[]))

    survivor, replacement = run(work, 2, timeout=90)
    assert survivor == replacement and survivor[0] == survivor[1] >= 3


def check_a_dropped_worker(run):
    """It raises once the survivor has left the function, and a slow driver has not killed it."""

    def work():
        import kungfu as kf
        from kungfu._core.membership import current_worker

        member = current_worker().member

        @kf.elastic.run
        def train(state):
            if member.id == 1:
                kf.shutdown()
                while member.wait().phase < 2:
                    pass
                kf.barrier()
            return "done"

        result = train(kf.elastic.State())
        while 1 in member.wait().workers:
            pass
        return result

    with mock.patch("kungfu.ray._driver._TURN_SECONDS", 30):
        assert run(work, 2, timeout=60) == ["done"]


def check_failures(run, worker_error):
    def fail(how):
        import kungfu as kf

        kf.barrier()
        if kf.rank() == 1:
            if how == "raise":
                raise KeyError("no such shard")
            os.kill(os.getpid(), signal.SIGKILL)
        kf.barrier()

    with pytest.raises(worker_error, match="rank 1 raised KeyError") as caught:
        run(fail, 2, args=["raise"])
    assert caught.value.rank == 1 and isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(worker_error, match="rank 1 was lost outside"):
        run(fail, 2, args=["die"])
    with pytest.raises(TimeoutError):
        run(time.sleep, 1, args=[100], timeout=1)
    with pytest.raises(RuntimeError, match="no room for 9 x"):
        run(print, 9, start_timeout=1)
    with pytest.raises(ValueError, match="min_workers"):
        run(print, 0)


def drive():
    with local_ray(cpus=3) as ray, tempfile.TemporaryDirectory() as folder:
        from kungfu.ray import WorkerError, run

        check_results(run)
        check_replacement(run, folder)
        check_a_dropped_worker(run)
        check_failures(run, WorkerError)
        groups = ray.util.placement_group_table().values()
        assert {group["state"] for group in groups} == {"REMOVED"}
        wait_until(lambda: ray.available_resources().get("CPU") == 3, "the actors to end")


@pytest.mark.timeout(240)
def test_results_replacements_and_failures():
    require(find_spec("ray"), "ray")
    with bridged_hosts(1) as (host,):
        command = [*host.prefix, *rank_command(drive, [])]
        done = subprocess.run(
            command, env=job_environment(), capture_output=True, text=True, timeout=220
        )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
