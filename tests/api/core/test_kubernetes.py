"""The manifest's command, with loopback addresses for its pods."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from support import BIN, ROOT
from support.elastic import WORKERS, elastic_job, kill_tree
from support.services import redis_server


@pytest.mark.slow
def test_pods_join_are_evicted_are_lost_and_come_too_late(tmp_path):
    manifest = next(yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text()))
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    with redis_server(tmp_path) as url, elastic_job(tmp_path) as job, ExitStack() as stack:
        output = stack.enter_context((tmp_path / "output").open("ab"))

        def start_pod(number):
            flags = " ".join(container["args"][:-2]).replace("$(POD_IP)", f"127.0.0.{number}")
            flags = flags.replace("$(JOB_UID)", "uid")
            flags = flags.replace("redis://training-store:6379", url).split()
            program = sys.executable, "-P", WORKERS, tmp_path, "train", "[]"
            job.launchers[number] = subprocess.Popen(
                [BIN / container["command"][0], *flags, *program],
                env=os.environ | {"KUNGFU_JOB_SECRET": "test", "KUNGFU_LINK_TIMEOUT": "7s"},
                stdout=output,
                stderr=output,
            )
            stack.callback(kill_tree, job.launchers[number])

        for number in (1, 2, 3):
            start_pod(number)
        version = job.training(3)[0]["version"]
        job.launchers[1].terminate()
        assert job.launchers[1].wait(60) == 143, job.output
        version = job.training(2, version)[0]["version"]
        kill_tree(job.launchers[2])
        start_pod(4)
        job.training(2, version)
        job.finish(3, 4)
        job.check_weights(2)
        start_pod(5)
        assert job.launchers[5].wait(60) == 0 and "has already finished" in job.output
