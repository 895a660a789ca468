"""What a worker on this machine is given, and how its job ends."""

import os
import re
import signal
import socket
import subprocess
import time

import pytest

from kungfu.cli import run
from kungfu.cli.job import cpus_for, gpu_for
from kungfu.cluster.environment import Settings, discover_job, threads_for

SHOW = """
    import json, os, sys
    print(json.dumps({
        "rank": int(os.environ["RANK"]), "argv": sys.argv[1:], "cwd": os.getcwd(),
        "cpus": sorted(os.sched_getaffinity(0)), "stdin": sys.stdin.read(), **os.environ
    }))
"""


def column(job, name):
    return [worker.get(name) for worker in job.objects]


def test_default_environment(launcher):
    before = int(time.time())
    first, second = (
        launcher.start("-np 3 -H 127.0.0.1:2,127.0.0.2:4,127.0.0.3", script=SHOW),
        launcher.start(
            "-q -x KUNGFU_ALLREDUCE_STRATEGY=TREE", script=SHOW, env={"KUNGFU_JOB_SECRET": "old"}
        ),
    )
    job = first.wait()
    for names, values in {
        "RANK KUNGFU_RANK ROLE_RANK": ["0", "1", "2"],
        "WORLD_SIZE KUNGFU_SIZE ROLE_WORLD_SIZE": ["3"] * 3,
        "GROUP_RANK NODE_RANK": ["0", "0", "1"],
        "GROUP_WORLD_SIZE": ["2"] * 3,
        "TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS": ["0"] * 3,
        "TORCHELASTIC_USE_AGENT_STORE": ["False"] * 3,
        "LOCAL_RANK KUNGFU_LOCAL_RANK": ["0", "1", "0"],
        "CUDA_VISIBLE_DEVICES KUNGFU_CUDA_VISIBLE_DEVICES": ["0", "1", "0"],
        "LOCAL_WORLD_SIZE KUNGFU_LOCAL_SIZE": ["2", "2", "1"],
        "KUNGFU_SELF_SPEC": ["127.0.0.1:0", "127.0.0.1:0", "127.0.0.2:0"],
        "KUNGFU_ALLREDUCE_STRATEGY": ["AUTO"] * 3,
        "KUNGFU_INIT_CLUSTER_VERSION KUNGFU_INIT_PROGRESS": ["0"] * 3,
        "PYTHONUNBUFFERED": ["1"] * 3,
        "MASTER_ADDR": ["127.0.0.1"] * 3,
        "stdin": [""] * 3,
        "cpus": [sorted(os.sched_getaffinity(0))] * 3,
    }.items():
        for name in names.split():
            assert column(job, name) == values, name
    worker, other = job.objects[0], second.wait().objects[0]
    assert 1 <= int(worker["OMP_NUM_THREADS"]) <= max(1, len(worker["cpus"]) // 3)
    assert before <= int(worker["KUNGFU_JOB_START_TIMESTAMP"])
    assert int(worker["KUNGFU_JOB_START_TIMESTAMP"]) <= int(worker["KUNGFU_PROC_START_TIMESTAMP"])
    assert worker["KUNGFU_RENDEZVOUS"] == f"tcp://{worker['KUNGFU_PARENT_ID']}"
    assert worker["KUNGFU_INIT_RUNNERS"].startswith(worker["KUNGFU_PARENT_ID"] + ",127.0.0.2:")
    assert len(worker["KUNGFU_JOB_SECRET"]) == len(other["KUNGFU_JOB_SECRET"]) == 64
    for name in ("KUNGFU_JOB_SECRET", "KUNGFU_JOB_ID", "TORCHELASTIC_RUN_ID"):
        assert len(set(column(job, name))) == 1 and worker[name] != other[name]
    assert "[I] command: kungfu-run -np 3" in job.out and "[I] interfaces: lo 127.0.0.1" in job.out
    # Ranks that a worker starts by PyTorch's variables must not look for torchrun's store.
    torchs = {k: v for k, v in worker.items() if k.isupper() and not k.startswith("KUNGFU_")}
    assert discover_job(torchs).rendezvous.startswith("tcp://")
    assert other["KUNGFU_ALLREDUCE_STRATEGY"] == "TREE"
    assert "[I]" not in second.out


def test_a_horovodrun_command_line(launcher):
    job = launcher.start(
        "--num-proc 2 --hosts 127.0.0.2:2 --network-interfaces none0,lo --gloo --verbose",
        "--start-timeout 300 --output-filename logs --fusion-threshold-mb 32",
        "--stall-check-warning-time-seconds 7 --stall-check-shutdown-time-seconds=90",
        script=SHOW,
    ).wait()
    assert column(job, "KUNGFU_SELF_SPEC") == ["127.0.0.1:0"] * 2
    assert column(job, "MASTER_ADDR") == ["127.0.0.1"] * 2
    settings = Settings.from_environ(job.objects[0])
    assert (settings.stall_warning, settings.timeout) == (7, 90)
    assert "[D] " in job.out and len(list((launcher.folder / "logs").glob("*.stdout.log"))) == 2
    dated = launcher.start("-q --prefix-output-with-timestamp echo text").wait()
    assert re.fullmatch(r"[\d-]{10} [\d:]{8} \[127.0.0.1.0::stdout\] text\n", dated.out)
    failed = launcher.start("--network-interfaces none0", script=SHOW).wait(1)
    assert "127.0.0.1 has no usable address on none0. These interfaces have" in failed.err


def test_flags_reach_workers(launcher, port):
    (launcher.folder / "hosts").write_text("127.0.0.1 slots=1\r\n127.0.0.2:1\r\n")
    (launcher.folder / "tuning.json").write_text("{}")
    (launcher.folder / "work").mkdir()
    job = launcher.start(
        f"-np 2 -H 127.0.0.9 -hostfile hosts -port-range {port}-{port} -strategy ring -t0 17",
        "-tuning tuning.json -job-id mine -x TOKEN=hunter2 -wdir work -logfile run.log",
        script=SHOW,
        env={"CUDA_VISIBLE_DEVICES": "5,3", "OMP_NUM_THREADS": "7", "KUNGFU_USE_AFFINITY": "on"},
    ).wait()
    for name, value in {
        "KUNGFU_INIT_PEERS": f"127.0.0.1:{port},127.0.0.2:{port}",
        "KUNGFU_ALLREDUCE_STRATEGY": "RING",
        "KUNGFU_TUNING": str(launcher.folder / "tuning.json"),
        "KUNGFU_JOB_START_TIMESTAMP": "17",
        "KUNGFU_JOB_ID": "mine",
        "CUDA_VISIBLE_DEVICES": "5",
        "OMP_NUM_THREADS": "7",
        "TOKEN": "hunter2",
        "cwd": str(launcher.folder / "work"),
    }.items():
        assert column(job, name) == [value] * 2, name
    assert f"[127.0.0.2.{port}::stdout] " in job.out
    log = (launcher.folder / "run.log").read_text()
    assert "-x TOKEN=... " in log and "hunter2" not in log
    first, second = column(job, "cpus")
    assert {*first, *second} == os.sched_getaffinity(0)
    assert not {*first} & {*second} or len(os.sched_getaffinity(0)) == 1


def test_allow_nvlink_leaves_every_gpu_visible(launcher):
    job = launcher.start("-np 3 -allow-nvlink", script=SHOW, env={"CUDA_VISIBLE_DEVICES": "5,3"})
    assert column(job.wait(), "CUDA_VISIBLE_DEVICES") == ["5,3"] * 3
    assert column(job, "KUNGFU_CUDA_VISIBLE_DEVICES") == ["5", "3", "-1"]


def test_one_rank_gets_the_input(launcher, sshd):
    script = """
        import os, sys
        if os.environ["RANK"] == "1":
            breakpoint()
        print(os.environ["RANK"], len(sys.stdin.read()))
    """
    flags = "-q -np 2 -H 127.0.0.1,pet-name -stdin 1", sshd.flags
    job = launcher.start(*flags, script=script, env=launcher.mock_names({}), stdin=subprocess.PIPE)
    job.wait_for("(Pdb) ").process.stdin.write(b"p 6 * 7\n")
    job.process.stdin.flush()
    job.wait_for("(Pdb) ", 2).process.communicate(b"continue\n" + b"x" * 10**6, timeout=60)
    job.process.stdin = None
    assert "42\n" in job.wait().out and "1 1000000\n" in job.out and "0 0" in job.lines


def test_shares_of_a_host():
    assert [gpu_for(slot, "2, GPU-ab,x,1") for slot in range(4)] == ["2", "GPU-ab", "-1", "-1"]
    assert gpu_for(0, "") == gpu_for(1, "-1,0") == "-1"
    assert [cpus_for(slot, 3, range(8)) for slot in range(3)] == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert [cpus_for(slot, 4, [6, 9]) for slot in range(4)] == [[6], [6], [9], [9]]
    assert [threads_for(4, 64, None), threads_for(4, 64, 7.5), threads_for(4, 2, 9)] == [16, 2, 1]


def test_two_names_of_one_address_are_one_host(launcher):
    names = launcher.mock_names({"alias": ["127.0.0.2"]})
    job = launcher.start("-np 2 -H 127.0.0.2,alias", script=SHOW, env=names).wait()
    assert column(job, "LOCAL_RANK") == column(job, "CUDA_VISIBLE_DEVICES") == ["0", "1"]


def test_a_failure_stops_a_sleeping_rank(launcher):
    job = launcher.start("-np 2", ["sh", "-c", '[ "$RANK" = 0 ] && exit 3; sleep 120']).wait(3)
    assert job.err == "[E] rank 0 on 127.0.0.1 exited with status 3\n"


def test_others_get_time_to_report(launcher):
    program = '[ "$RANK" = 1 ] && kill -SEGV $$; sleep 0.2; echo last words; exit 1'
    program = f"ulimit -c 0; {program}"
    job = launcher.start("-np 2", ["sh", "-c", program]).wait(128 + signal.SIGSEGV)
    assert job.lines == ["last words"]
    assert "rank 1 on 127.0.0.1 was killed by SIGSEGV" in job.err


def test_timeout_and_delay(launcher):
    before = time.time()
    job = launcher.start("-delay 1s -timeout 300ms sleep 100").wait(1)
    assert time.time() - before > 1.3
    assert "the job reached its -timeout of 0.3s" in job.err


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-program", 127, "cannot find the program 'no-such-program'"),
        ("train.py", 127, "write: python train.py"),
        ("./train.py", 126, "./train.py is not an executable file"),
        ("./garbage", 126, "Exec format error"),
        ("-wdir missing true", 1, "cannot enter the working directory missing"),
    ],
)
def test_a_program_that_cannot_start(program, status, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "garbage").write_bytes(b"\0")
    (tmp_path / "garbage").chmod(0o755)
    handler = signal.getsignal(signal.SIGINT)
    assert run.main(["-np", "2", *program.split()]) == status
    assert message in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("flag", ["-port {0}", "-port-range {0}-{0}"])
def test_a_taken_port_is_named_before_anything_starts(launcher, flag):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        job = launcher.start(flag.format(port), "echo started").wait(1)
    assert str(port) in job.err and flag.split()[0] in job.err
    assert job.lines == []


def test_a_fault_of_the_dynamic_loader_is_rerun_a_few_times(launcher):
    fault = "echo run; echo 'Inconsistency detected by ld.so: x' >&2; exit 127"
    once = launcher.start(["sh", "-c", f"[ -e flag ] && exit 0; touch flag; {fault}"])
    always = launcher.start(["sh", "-c", fault])
    assert once.wait(0).lines == ["run"]
    assert always.wait(127).lines == ["run"] * 4
