"""kungfu.ray on a real Ray, which has a network namespace to itself."""

import os
import signal
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from support import require
from support.checks import each_check, run_checks
from support.jobs import job_environment, rank_command
from support.local_ray import local_ray
from support.namespaces import bridged_hosts
from support.services import wait_until


def run(*args, **options):
    """Ray must not be imported before `local_ray` has set its environment."""
    import kungfu.ray

    return kungfu.ray.run(*args, **options)


def check_results():
    def work(base, *, scale):
        import numpy as np

        import kungfu as kf

        total = kf.all_reduce(np.array([base + kf.rank()]))
        return kf.rank(), kf.local_size(), int(total[0]) * scale, os.environ["COLOUR"]

    results = run(work, 3, args=[10], kwargs={"scale": 2}, env={"COLOUR": "red"})
    assert results == [(rank, 3, 66, "red") for rank in range(3)]


def check_replacement():
    folder = os.environ["HOME"]  # local_ray's own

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


def check_a_dropped_worker():
    """It raises once the survivor has left the function, and a slow driver has not killed it."""

    def work():
        import kungfu as kf
        from kungfu.cluster.environment import discover_job
        from kungfu.cluster.membership import RecordStore
        from kungfu.cluster.stores import open_store

        job = discover_job(os.environ)
        store = open_store(job.rendezvous, job_id=job.job_id, secret=job.secret, timeout=30)
        records = RecordStore(store)

        @kf.elastic.run
        def train(state):
            if job.rank == 1:
                kf.shutdown()
                while records.read().phase < 2:
                    time.sleep(0.01)
                kf.barrier()
            return "done"

        result = train(kf.elastic.State())
        while 1 in records.read().workers:
            time.sleep(0.01)
        return result

    import ray

    def wait_long(*args, timeout, wait=ray.wait, **options):
        return wait(*args, timeout=max(timeout, 30), **options)

    with mock.patch.object(ray, "wait", wait_long):
        assert run(work, 2, timeout=60) == ["done"]


def check_failures():
    from kungfu.ray import WorkerError

    def fail(how):
        import kungfu as kf

        kf.barrier()
        if kf.rank() == 1:
            if how == "raise":
                raise KeyError("no such shard")
            os.kill(os.getpid(), signal.SIGKILL)
        kf.barrier()

    with pytest.raises(WorkerError, match="rank 1 raised KeyError") as caught:
        run(fail, 2, args=["raise"])
    assert caught.value.rank == 1 and isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(WorkerError, match="rank 1 was lost outside"):
        run(fail, 2, args=["die"])
    with pytest.raises(TimeoutError):
        run(time.sleep, 1, args=[100], timeout=1)
    with pytest.raises(RuntimeError, match="no room for 9 x"):
        run(print, 9, start_timeout=1)
    with pytest.raises(ValueError, match="min_workers"):
        run(print, 0)


def drive(checks):
    with local_ray(cpus=3) as ray:
        run_checks(globals(), checks)
        groups = ray.util.placement_group_table().values()
        assert {group["state"] for group in groups} == {"REMOVED"}
        wait_until(lambda: ray.available_resources().get("CPU") == 3, "the actors to end")


@pytest.mark.slow
@pytest.mark.timeout(240)
@each_check(__file__)
def test_on_ray(checks):
    require(find_spec("ray"), "ray")
    with bridged_hosts(1) as (host,):
        command = [*host.prefix, *rank_command(drive, [checks])]
        done = subprocess.run(
            command, env=job_environment(), capture_output=True, text=True, timeout=220
        )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
