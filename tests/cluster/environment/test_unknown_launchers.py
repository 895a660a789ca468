"""Launchers that tell a process its rank, but not where to meet; and ids in shared stores."""

import json

import pytest

from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import discover_job
from support.namespaces import bridged_hosts
from support.services import free_port
from support.sums import SUM, run_side_by_side

CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
}
HERE = {"KUNGFU_HOST": "127.0.0.1"}
TCP = HERE | {"KUNGFU_RENDEZVOUS": "tcp://127.0.0.1:1"}
SHARED = HERE | {"KUNGFU_RENDEZVOUS": "file:///shared"}


def tf_config(kind, index):
    return {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": kind, "index": index}})}


def master(rank, port):
    return {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def test_pytorchs_variables_alone_form_jobs_without_pytorch():
    command = [*SUM[:-1], f"import sys; sys.modules['torch'] = None; {SUM[-1]}"]
    first = free_port()
    places = [(rank, port) for port in (first, first + 1) for rank in range(2)]
    results = run_side_by_side(*((command, master(*place)) for place in places))
    assert results == [(0, f"{rank} 2 11\n") for rank, _ in places]


def test_rank_0s_pod_may_be_told_localhost():
    with bridged_hosts(2) as pods:
        names = enumerate(["localhost", pods[0].address])
        pod = {"KUBERNETES_SERVICE_HOST": "10.0.0.9", "KUNGFU_JOIN_TIMEOUT": 30}
        ranks = [(pods[r].prefix + SUM, master(r, 1) | pod | {"MASTER_ADDR": x}) for r, x in names]
        assert run_side_by_side(*ranks) == [(0, "0 2 11\n"), (0, "1 2 11\n")]


def test_a_script_can_use_master_port_before_and_after():
    script = f"""
import os, torch, torch.distributed as dist
import kungfu as kf
kf.init()
dist.init_process_group("gloo")
kf.shutdown()
{SUM[-1]}
dist.all_reduce(x := torch.ones(1))
assert x == 2
dist.destroy_process_group()
"""
    port, loopback = free_port(), {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [([*SUM[:-1], script], master(rank, port) | loopback) for rank in range(2)]
    for rank, (status, output) in enumerate(run_side_by_side(*ranks)):
        assert status == 0 and f"{rank} 2 11\n" in output, output


def test_horovods_variables_fail_until_the_advice_is_followed():
    def run(**variables):
        ranks = [{"HOROVOD_RANK": rank, "HOROVOD_SIZE": 2} | variables for rank in range(2)]
        return run_side_by_side(*((SUM, rank) for rank in ranks))

    for status, output in run():
        assert status == 1 and "Set KUNGFU_RENDEZVOUS" in output
    results = run(KUNGFU_RENDEZVOUS=f"tcp://127.0.0.1:{free_port()}")
    assert results == [(0, "0 2 11\n"), (0, "1 2 11\n")]


@pytest.mark.parametrize(
    ("environ", "missing"),
    [
        ({"RANK": "2", "WORLD_SIZE": "3"}, {}),
        ({"PMI_RANK": "2", "PMI_SIZE": "3"}, {}),
        ({"MV2_COMM_WORLD_RANK": "2", "MV2_COMM_WORLD_SIZE": "3"}, {}),
        ({"JSM_NAMESPACE_RANK": "2", "JSM_NAMESPACE_SIZE": "3", "PMIX_RANK": "2"}, {}),
        ({"FLUX_TASK_RANK": "2", "FLUX_JOB_SIZE": "3"}, {}),
        ({"AWS_BATCH_JOB_NODE_INDEX": "2", "AWS_BATCH_JOB_NUM_NODES": "3"}, {}),
        ({"SKYPILOT_NODE_RANK": "2", "SKYPILOT_NUM_NODES": "3"}, {}),
        ({"SM_HOSTS": '["algo-3", "algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-3"}, {}),
        (tf_config("worker", 1), {}),
        ({"WORLD_SIZE": "3"}, {"RANK": "2"}),
        ({"PALS_RANKID": "2", "PALS_LOCAL_SIZE": "3"}, {"KUNGFU_SIZE": "3"}),
        ({"ALPS_APP_PE": "2"}, {"KUNGFU_SIZE": "3"}),
        ({"PMIX_RANK": "2"}, {"KUNGFU_SIZE": "3"}),
    ],
)
def test_one_of_several_never_runs_alone_unasked(environ, missing):
    with pytest.raises(ConfigurationError, match=f"{''.join(missing)}.*KUNGFU_RENDEZVOUS"):
        discover_job(environ)
    job = discover_job(environ | missing | TCP)
    assert (job.rank, job.size) == (2, 3)
    assert discover_job(environ | {"KUNGFU_RANK": "0", "KUNGFU_SIZE": "1"}).size == 1
    with pytest.raises(ConfigurationError, match="Set KUNGFU_JOB_ID"):
        discover_job(environ | missing | SHARED)


@pytest.mark.parametrize(
    "environ",
    [
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"RANK": "major", "WORLD_SIZE": "huge"},
        {"WORLD_SIZE": "8", "SLURM_JOB_ID": "7"},
        {"PMIX_RANK": "0"},
        {"TF_CONFIG": "{}", "SM_HOSTS": "["},
        tf_config("evaluator", 0),
    ],
)
def test_a_lone_process_stays_alone(environ):
    assert discover_job(environ).size == 1


def test_a_launcher_that_we_know_wins_over_what_describes_it_or_its_host():
    for more in ({"RANK": "0", "WORLD_SIZE": "2"}, tf_config("chief", 0), {"PMIX_RANK": "1"}):
        job = discover_job(SRUN | TCP | more)
        assert (job.launcher, job.rank, job.size) == ("srun", 1, 2)


def test_ids_in_a_shared_store_differ_wherever_runs_do():
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
    runs = [
        SRUN | {"SLURM_CLUSTER_NAME": "one"},
        SRUN | {"SLURM_CLUSTER_NAME": "two"},
        torchrun | {"TORCHELASTIC_RUN_ID": "123"},
        torchrun | {"TORCHELASTIC_RUN_ID": "123", "MASTER_ADDR": "b"},
        torchrun | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2"},
    ]
    assert len({discover_job(run | SHARED).job_id for run in runs}) == len(runs)
    by_hand = {"KUNGFU_RANK": "1", "KUNGFU_SIZE": "2"}
    one_host = torchrun | {"LOCAL_WORLD_SIZE": "2"}
    for nameless in (torchrun | {"TORCHELASTIC_RUN_ID": "none"}, one_host, by_hand):
        for url in ("file:///shared", "redis://127.0.0.1", "etcd://127.0.0.1"):
            with pytest.raises(ConfigurationError, match="Set KUNGFU_JOB_ID"):
                discover_job(nameless | HERE | {"KUNGFU_RENDEZVOUS": url})
        assert discover_job(nameless | SHARED | {"KUNGFU_JOB_ID": "mine"}).job_id == "mine"
