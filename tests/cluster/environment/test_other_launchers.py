"""One script, unchanged, under the real srun, mpirun, mpiexec and torchrun."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from support import bench, require, require_program
from support.services import clean_environ, free_port, running, wait_until
from support.services_slurm import slurm_cluster, two_hosts

pytestmark = pytest.mark.slow

TRAIN = [sys.executable, str(Path(__file__).with_name("train.py"))]
LOOPBACK, FIRST, SECOND = "127.0.0.1", "10.77.0.1", "10.77.0.2"


def launch(*commands, succeeds=True, **variables):
    """Runs the commands side by side, and returns the output of each."""
    environ = clean_environ(**{"KUNGFU_JOIN_TIMEOUT": 60} | variables)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        started = [
            stack.enter_context(running(command, env=environ, text=True, **pipes))
            for command in commands
        ]
        outputs = [process.communicate(timeout=100)[0] for process in started]
    assert [process.returncode == 0 for process in started] == [succeeds] * len(started), outputs
    return outputs


def check(output, *hosts, also_at=()):
    """Each rank has the sum of 10**rank, and listens only at its entry of `hosts`.

    A store that rank 0 serves may listen `also_at` other addresses.
    """
    reports = sorted(
        map(json.loads, re.findall(r"found (\{.*\})", output)), key=lambda r: r["place"]
    )
    size = len(hosts)
    places = [[rank, size, hosts.count(host), int("1" * size)] for rank, host in enumerate(hosts)]
    assert [report["place"] for report in reports] == places, output
    for rank, host in enumerate(hosts):
        listening = set(reports[rank]["listening"])
        assert listening - set(also_at if rank == 0 else ()) == {host}, output


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(hosts):
    with slurm_cluster(hosts) as variables:
        yield [*hosts[0].enter, "env", *(f"{name}={value}" for name, value in variables.items())]


@pytest.fixture
def remote_shell(hosts, tmp_path):
    """Stands in for ssh to the second host."""
    path = tmp_path / "shell"
    path.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done; shift\n'
        f'exec {shlex.join(hosts[1].enter)} sh -c "$*"\n'
    )
    path.chmod(0o755)
    return path


def open_mpi():
    return [
        require_program("mpirun"),
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
    ]


def mpich():
    """PyPI's MPICH cannot share an environment with Open MPI, and Debian's has its own name."""
    folder = os.environ.get("KUNGFU_TEST_MPICH")
    path = shutil.which(f"{folder}/bin/mpiexec" if folder else "mpiexec.hydra")
    require(path, "MPICH, from Debian or in the environment that KUNGFU_TEST_MPICH names")
    return [path]


def torchrun(*options):
    return [require_program("torchrun"), "--monitor-interval=0.05", *options]


def test_alone():
    check(*launch(TRAIN), LOOPBACK)


@pytest.mark.parametrize("launcher", [open_mpi, mpich])
def test_two_mpi_jobs_at_once_on_one_host(launcher):
    # The shell in between must not hide which run a rank belongs to.
    wrapped = ["sh", "-c", '"$@" && true', "sh", *TRAIN]
    two, three = launch([*launcher(), "-n", 2, *TRAIN], [*launcher(), "-n", 3, *wrapped])
    check(two, *[LOOPBACK] * 2)
    check(three, *[LOOPBACK] * 3)


@pytest.mark.parametrize("launcher", [open_mpi, mpich])
def test_mpi_on_two_hosts_needs_an_address_and_says_so(launcher, hosts, remote_shell):
    # On rank 0's own host, this name means 127.0.1.1.
    store = "tcp://host1:4000"
    if launcher is open_mpi:
        options = ["--mca", "plm_ssh_agent", remote_shell, "-H", f"{FIRST}:2,{SECOND}:1"]
        passing, hint = ["-x", f"KUNGFU_RENDEZVOUS={store}"], "mpirun -x"
    else:
        options = ["-launcher", "ssh", "-launcher-exec", remote_shell, "-iface", "wire"]
        options += ["-hosts", f"{FIRST}:2,{SECOND}:1"]
        passing, hint = ["-genv", "KUNGFU_RENDEZVOUS", store], "mpiexec -genv"
    command = [*hosts[0].enter, *launcher(), *options, "-n", 3]
    (refusal,) = launch([*command, *TRAIN], succeeds=False)
    assert f"Set KUNGFU_RENDEZVOUS on every rank ({hint}" in refusal
    (output,) = launch([*command, *passing, *TRAIN])
    check(output, FIRST, FIRST, SECOND, also_at=["127.0.1.1"])


def test_torchrun_restarts_a_job_that_crashed(tmp_path):
    store = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = torchrun("--nproc-per-node=2", "--max-restarts=1", *store)
    (output,) = launch([*command, TRAIN[1], "--crash-once", tmp_path / "crashed"])
    assert (tmp_path / "crashed").exists()
    check(output, LOOPBACK, LOOPBACK)


@pytest.mark.parametrize("agent_serves", [True, False])
def test_torchrun_on_two_hosts(hosts, agent_serves, tmp_path):
    options = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=host1:4001", "--rdzv-id=run"]
    # Keeps the ranks' output apart from the agents'. An agent prints a stack trace of its own
    # whenever the one that serves their store exits first.
    options += ["--redirects=3", f"--log-dir={tmp_path}"]
    launch(
        *([*host.enter, *torchrun(*options), TRAIN[1]] for host in hosts),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE=int(not agent_serves),
    )
    output = "".join(log.read_text() for log in tmp_path.rglob("std*.log"))
    check(output, FIRST, SECOND, also_at=[] if agent_serves else ["::", "0.0.0.0"])
    assert "TCPStore::compareSet" not in output


BENCH = [*bench.COMMAND, *bench.BRIEF, "--sizes", "4,1M", "--op", "prod", "--compare", "gloo"]


def check_benchmark(path, outputs, hosts):
    document = json.loads(path.read_text())
    assert (document["complete"], document["hosts"]) == (True, hosts)
    assert [row["contender"] for row in document["results"]] == ["kungfu", "Gloo"] * 2
    assert "".join(outputs).count("Verdict") == 1


def test_the_benchmark_inside_srun(slurm, tmp_path):
    srun = [*slurm, "srun", "-N2", "-n3", "--distribution=cyclic"]
    outputs = launch([*srun, *BENCH, "--json", tmp_path / "run"])
    check_benchmark(tmp_path / "run", outputs, {FIRST: 2, SECOND: 1})


def test_the_benchmark_started_on_each_host(hosts, tmp_path):
    flags = "-H", "host1,host2", "-nic", "wire", "--json", tmp_path / "run"
    outputs = launch(*([*host.enter, *BENCH, *flags] for host in hosts))
    check_benchmark(tmp_path / "run", outputs, {"host1": 1, "host2": 1})


def test_srun_jobs_side_by_side_on_one_node_and_on_two(slurm):
    one_node, two_nodes, again = launch(
        [*slurm, "srun", "--nodelist=n02", "-N1", "-n2", *TRAIN],
        [*slurm, "srun", "-N2", "-n3", "--distribution=cyclic", *TRAIN],
        [*slurm, "srun", "-N2", "-n2", "--mpi=pmi2", *TRAIN],
    )
    check(one_node, LOOPBACK, LOOPBACK)
    check(two_nodes, FIRST, SECOND, FIRST)
    check(again, FIRST, SECOND)


def test_a_batch_script_is_alone_and_its_steps_are_not(slurm, tmp_path):
    steps = {
        "alone": TRAIN,
        "part": ["srun", "-N1", "-n2", *TRAIN],
        "whole": ["srun", *TRAIN],
        "file": ["env", f"KUNGFU_RENDEZVOUS=file://{tmp_path}", "srun", *TRAIN],
        # Its ranks inherit the variables of the step that runs its daemons, one on each node.
        "mpirun": [*open_mpi(), "-x", "KUNGFU_RENDEZVOUS=tcp://host1:4002", *TRAIN],
    }
    script = "; ".join(f"{shlex.join(step)} >{name} 2>&1" for name, step in steps.items())
    # `sbatch --wait` polls only every few seconds.
    launch(
        [
            *slurm,
            "sbatch",
            "-N2",
            "--ntasks-per-node=2",
            f"--chdir={tmp_path}",
            "--wrap",
            f"{script}; >end",
        ]
    )
    wait_until((tmp_path / "end").exists, "the batch job", 30)
    output = {name: (tmp_path / name).read_text() for name in steps}
    check(output["alone"], LOOPBACK)
    check(output["part"], LOOPBACK, LOOPBACK)
    check(output["whole"], FIRST, FIRST, SECOND, SECOND)
    check(output["file"], FIRST, FIRST, SECOND, SECOND)
    check(output["mpirun"], FIRST, FIRST, SECOND, SECOND, also_at=["127.0.1.1"])


@pytest.mark.parametrize("inner", ["torchrun", "kungfu-run"])
def test_a_launcher_inside_srun_wins(slurm, inner):
    command = {
        "torchrun": lambda: [*torchrun("--standalone", "--nproc-per-node=2"), TRAIN[1]],
        "kungfu-run": lambda: [require_program("kungfu-run"), "-np", 2, *TRAIN],
    }[inner]()
    check(*launch([*slurm, "srun", "-n1", "-c2", *command]), LOOPBACK, LOOPBACK)


@pytest.mark.parametrize("kind", ["redis", "etcd"])
def test_any_launcher_can_name_a_store(kind, shared_server):
    variables = {"KUNGFU_RENDEZVOUS": shared_server(kind), "KUNGFU_JOB_ID": "named"}
    check(*launch([*open_mpi(), "-n", 2, *TRAIN], **variables), LOOPBACK, LOOPBACK)


def test_a_loopback_address_across_hosts_is_an_error_on_every_rank(hosts, tmp_path):
    outputs = launch(
        [*hosts[0].enter, "env", "KUNGFU_RANK=0", *TRAIN],
        [*hosts[1].enter, "env", "KUNGFU_RANK=1", "KUNGFU_HOST=host2", *TRAIN],
        succeeds=False,
        KUNGFU_SIZE=2,
        KUNGFU_JOB_ID="job",
        KUNGFU_RENDEZVOUS=f"file://{tmp_path}",
    )
    for output in outputs:
        assert "rank 1 listens on the loopback address 127.0.1.1" in output


def test_tls_and_a_secret_file_are_taken_from_the_environment(slurm, tmp_path):
    (tmp_path / "secret").write_text("open sesame\r\n")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority")
    for name, signer in [("trusted", authority), ("foreign", trustme.CA())]:
        signer.issue_cert("job.invalid").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / name
        )

    def run(certificate, **options):
        return launch(
            [*slurm, "srun", "-N2", "-n2", *TRAIN],
            KUNGFU_JOB_SECRET_FILE=tmp_path / "secret",
            KUNGFU_TLS_CERT=tmp_path / certificate,
            KUNGFU_TLS_KEY=tmp_path / certificate,
            KUNGFU_TLS_CA=tmp_path / "authority",
            **options,
        )[0]

    output = run("trusted")
    check(output, FIRST, SECOND)
    assert "TLS failed" in run("foreign", succeeds=False, SLURM_KILL_BAD_EXIT=1)


def test_a_subprocess_of_a_rank_is_refused_and_the_job_goes_on():
    script = """
import subprocess, sys
import kungfu as kf
kf.init()
child = subprocess.run([sys.executable, sys.argv[1]], capture_output=True, text=True)
assert f"started by rank {kf.rank()}, and is not a rank" in child.stderr, child
exec(open(sys.argv[1]).read())
"""
    command = [*open_mpi(), "-n", 2, sys.executable, "-P", "-c", script, TRAIN[1]]
    check(*launch(command), LOOPBACK, LOOPBACK)
