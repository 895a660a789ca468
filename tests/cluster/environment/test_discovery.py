"""Environments written by hand. test_other_launchers.py runs the launchers themselves."""

import socket
import subprocess
import sys

import pytest

from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import Job, discover_job, expand_nodes, tasks_on_node
from support.services import clean_environ
from support.services_slurm import two_hosts

OURS = Job(1, 2, "127.0.0.2", 0, "ours", b"secret", "tcp://127.0.0.2:1", 0, 0, 1).to_environ()
BY_HAND = {"KUNGFU_RANK": "1", "KUNGFU_SIZE": "2", "KUNGFU_RENDEZVOUS": "tcp://127.0.0.1:1"}
BY_HAND |= {"KUNGFU_JOB_ID": "job"}
TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "RANK": "2",
    "WORLD_SIZE": "3",
    "LOCAL_RANK": "2",
    "LOCAL_WORLD_SIZE": "3",
    "MASTER_ADDR": "::1",
    "MASTER_PORT": "29500",
}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
    "PMIX_NAMESPACE": "run@1",
}
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "5", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {
    "SLURM_PROCID": "4",
    "SLURM_LOCALID": "4",
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_TASKS_PER_NODE": "5",
}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, (0, 1, None)),
        ({"RANK": "3", "WORLD_SIZE": "8", "KUNGFU_RENDEZVOUS": "unix://a"}, (3, 8, "unix://a")),
        (SBATCH, (0, 1, None)),
        *[
            (SRUN | {"SLURM_STEP_ID": step}, (0, 1, None))
            for step in ("4294967290", "-4", "-5", "-6", "batch")
        ],
        (SRUN, (4, 5, "unix://slurm-7.1")),
        (SRUN | {"PMI_RANK": "4", "PMI_SIZE": "5"}, (4, 5, "unix://slurm-7.1")),
        (SRUN | {"KUNGFU_RENDEZVOUS": "file:///shared"}, (4, 5, "file:///shared")),
        (SRUN | MPIRUN, (3, 4, "unix://mpirun-run@1")),
        (SRUN | MPIRUN | TORCHRUN, (2, 3, "torch://[::1]:29500")),
        (SRUN | MPIRUN | TORCHRUN | OURS, (1, 2, "tcp://127.0.0.2:1")),
        (SRUN | BY_HAND, (1, 2, "tcp://127.0.0.1:1")),
    ],
)
def test_rank_size_and_store(environ, expected):
    job = discover_job(environ)
    assert (job.rank, job.size, job.rendezvous) == expected
    assert job.host.startswith("127.")


def test_ancestors_show_the_innermost_launcher_in_an_unusual_nesting():
    show = "import os; import kungfu.cluster.environment as e; print(e.discover_job(os.environ))"
    inner = ["env", *(f"{name}={value}" for name, value in TORCHRUN.items())]
    # The shell stands for torchrun, as a rank of kungfu-run.
    command = ["sh", "-c", '"$@"; true', "sh", *inner, sys.executable, "-P", "-c", show]
    shown = subprocess.check_output(command, env=clean_environ(**OURS), text=True)
    assert "rank=2, size=3, host='127.0.0.1', port=0, job_id='torchrun-29500'" in shown
    assert "rendezvous='torch://[::1]:29500'" in shown


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"KUNGFU_RANK": "one"}, "KUNGFU_RANK is 'one'"),
        ({"KUNGFU_RANK": "-1"}, "KUNGFU_RANK is '-1'"),
        ({"KUNGFU_RANK": "2"}, "ranks run from 0 to 1"),
        ({"KUNGFU_RANK": ""}, "KUNGFU_RANK must be set too"),
        ({"KUNGFU_SIZE": ""}, "KUNGFU_SIZE must be set too"),
        ({"KUNGFU_SIZE": "1000000000"}, "KUNGFU_SIZE .* 1 to 8192"),
        ({"KUNGFU_LOCAL_SIZE": "3"}, "KUNGFU_LOCAL_SIZE is 3"),
        ({"KUNGFU_RENDEZVOUS": ""}, "Set KUNGFU_RENDEZVOUS"),
        ({"KUNGFU_RENDEZVOUS": "node1:4000"}, "KUNGFU_RENDEZVOUS: .* must look like"),
        ({"KUNGFU_SELF_SPEC": "::1:4000"}, "KUNGFU_SELF_SPEC"),
        ({"KUNGFU_HOST": "0.0.0.0"}, "KUNGFU_HOST .* not an address of this machine"),
        ({"KUNGFU_NIC": "nothing0"}, "KUNGFU_NIC is 'nothing0', .* lo"),
    ],
)
def test_errors_name_the_variable(changes, message):
    with pytest.raises(ConfigurationError, match=message):
        discover_job(BY_HAND | changes)


@pytest.mark.parametrize(
    ("changes", "host"),
    [
        ({"KUNGFU_HOST": "127.0.0.3"}, "127.0.0.3"),
        ({"KUNGFU_HOST": "[::1]"}, "::1"),
        ({"KUNGFU_NIC": "lo"}, "127.0.0.1"),
        ({"KUNGFU_NIC": "lo", "KUNGFU_IP_FAMILY": "6"}, "::1"),
        ({"KUNGFU_RENDEZVOUS": "tcp://[::1]:1"}, "::1"),
        ({"KUNGFU_RENDEZVOUS": "file:///shared", "KUNGFU_LOCAL_SIZE": "2"}, "127.0.0.1"),
    ],
)
def test_the_host_never_comes_from_the_name_of_the_machine(changes, host, monkeypatch):
    monkeypatch.delattr(socket, "gethostname")
    assert discover_job(BY_HAND | changes).host == host


def test_routes_choose_among_several_interfaces():
    show = """
import os, sys
from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import discover_job
for url in sys.argv[1:]:
    try:
        print(discover_job({**os.environ, "KUNGFU_RENDEZVOUS": url}).host)
    except ConfigurationError as error:
        print(error)
"""
    with two_hosts() as (host, _):

        def hosts_for(*urls):
            command = [*host.enter, sys.executable, "-P", "-c", show, *urls]
            return subprocess.check_output(command, env=clean_environ(**BY_HAND), text=True)

        host.run(*"ip link add spare up type veth peer name spare-end".split())
        host.run(*"ip link set spare-end up".split())
        host.run(*"ip address add 10.78.0.1/24 dev spare".split())
        by_name, by_address, unclear = hosts_for(
            "tcp://host2:1", "redis://10.78.0.9", "file:///shared"
        ).splitlines()
        assert (by_name, by_address) == ("10.77.0.1", "10.78.0.1")
        assert "wire (10.77.0.1)" in unclear and "Set KUNGFU_NIC" in unclear
        host.run(*"ip route add default dev spare".split())
        assert hosts_for("file:///shared", "tcp://host1:1").split() == ["10.78.0.1"] * 2


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("n1", "n1"),
        ("a,b-2", "a b-2"),
        ("gpu[08-10,7],cpu3", "gpu08 gpu09 gpu10 gpu7 cpu3"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[01,03].x", "r1n01.x r1n03.x r2n01.x r2n03.x"),
    ],
)
def test_slurm_node_lists(nodes, names):
    assert list(expand_nodes(nodes)) == names.split()


def test_slurm_task_counts():
    assert [tasks_on_node("2(x3),1,12", node) for node in range(6)] == [2, 2, 2, 1, 12, None]


def test_steps_on_several_nodes_get_their_own_ports():
    environ = SRUN | {
        "SLURM_LOCALID": "0",
        "SLURM_STEP_TASKS_PER_NODE": "4,1",
        "SLURM_NODEID": "1",
        "SLURM_STEP_NODELIST": "10.77.0.[1-2]",
        "KUNGFU_HOST": "127.0.0.1",
    }
    changes = [{}, {"SLURM_STEP_ID": "2"}, {"SLURM_JOB_ID": "8"}]
    assert len({discover_job(environ | change).rendezvous for change in changes}) == 3
    reserved = discover_job(environ | {"SLURM_STEP_RESV_PORTS": "12000-12004"})
    assert (reserved.rendezvous, reserved.local_size) == ("tcp://10.77.0.1:12000", 1)
