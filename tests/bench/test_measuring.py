"""kungfu-bench with real jobs."""

import importlib.util
import os
import re
import shlex
import signal
import statistics
import threading
import time
from collections import Counter

import psutil
import pytest

from kungfu.bench.launching import KUNGFU, BenchJob, HostLayout, Mpi, limited_hosts
from kungfu.bench.timing import Contender
from kungfu.bench.workload import COLLECTIVES, Case
from kungfu.collective import STRATEGY_NAMES, Tuning
from support import require, require_program, require_root
from support.bench import BRIEF, measure, run_bench, run_first_in_ranks, started_bench

TWO_HOSTS = ["-H", "127.0.0.1,127.0.0.2"]


@pytest.fixture
def mpi():
    require(importlib.util.find_spec("mpi4py"), "mpi4py")
    require_program("mpiexec")


@pytest.fixture
def namespaces():
    require_root()
    require_program("tc")


def column(document, key):
    return list(dict.fromkeys(row[key] for row in document["results"]))


def ratios(row, others):
    return {other["contender"]: row["seconds"] / other["seconds"] for other in others}


@pytest.mark.slow
def test_every_collective_of_every_library(tmp_path, mpi):
    require(importlib.util.find_spec("torch"), "torch")
    document, tables = measure(
        *(tmp_path, *TWO_HOSTS, "--collective", "all,p2p", "--sizes", "70000", *BRIEF),
        *(
            "--op",
            "max",
            "--api",
            "kf,torch",
            "--compare",
            "mpi,gloo",
            "--plot",
            tmp_path / "plot.png",
        ),
    )
    assert (document["format"], document["version"], document["ranks"]) == ("kungfu-bench", 1, 2)
    assert document["hardware"]["usable_cpus"] == len(os.sched_getaffinity(0))
    assert column(document, "collective") == [
        *COLLECTIVES,
        "p2p_latency",
        "p2p_bandwidth",
        "p2p_rate",
    ]
    *ours, mpi_name, gloo = column(document, "contender")
    assert (ours, gloo) == (["kungfu", "kungfu torch"], "Gloo")
    assert mpi_name in ("Open MPI", "MPICH")
    assert re.match(rf"{mpi_name} \d", document["libraries"][mpi_name])
    assert f"{mpi_name} uses TCP on loopback" in tables
    rows = document["results"]
    for plain, backend, *peers in zip(*[iter(rows)] * 4, strict=True):
        assert plain["ratios"] == ratios(plain, peers)
        assert backend["ratios"] == ratios(backend, [plain, *peers])
    for row in rows:
        assert len(row["round_seconds"]) == 2
        assert 0 < statistics.median(row["round_seconds"]) == row["seconds"] <= row["p99_seconds"]
    printed = re.search(r"68.36 KiB +kungfu +([\d,.]+) ", tables)[1].replace(",", "")
    assert float(printed) == pytest.approx(rows[0]["seconds"] * 1e6, rel=0.01)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


SPOIL_MESSAGES = """
from kungfu.transport import Router
real = Router.recv
async def recv(*arguments):
    return (await real(*arguments))[::-1]
Router.recv = recv
"""


@pytest.mark.slow
def test_awaited_messages_are_timed_and_checked(tmp_path):
    require(importlib.util.find_spec("zmq"), "pyzmq")
    arguments = [*TWO_HOSTS, *BRIEF, "--api", "router", "--collective", "p2p"]
    document, tables = measure(tmp_path, *arguments, "--sizes", "64,64K", "--compare", "uvloop,zmq")
    assert column(document, "contender") == ["kungfu Router", "uvloop streams", "pyzmq"]
    rows = document["results"]
    for ours, *peers in zip(*[iter(rows)] * 3, strict=True):
        assert ours["ratios"] == ratios(ours, peers)
    assert [row["operations_per_sample"] for row in rows[::3]] == [64, 4, 1024, 32, 64, 64]
    printed = re.findall(r"pyzmq +[\d,.]+ ± *\d+%(?: +[\d,.]+){3} +([\d,.]+)", tables)[-1].replace(
        ",", ""
    )
    assert float(printed) == pytest.approx(1 / rows[-1]["seconds"], rel=0.01)

    # The last argument of these ranks is the second host.
    variables = run_first_in_ranks(tmp_path, "127.0.0.2", SPOIL_MESSAGES)
    result = run_bench(*arguments, "--sizes", "64", variables=variables)
    assert result.returncode == 1
    assert "wrong result of p2p_latency of 64 B by kungfu Router" in result.stderr


@pytest.mark.slow
def test_calls_are_timed_as_the_bare_round_trip_is(tmp_path):
    require(importlib.util.find_spec("grpc"), "grpcio")
    document, _ = measure(
        *(tmp_path, *TWO_HOSTS, *BRIEF, "--collective", "p2p_latency", "--sizes", "64,5M"),
        *("--api", "router,call,async_call", "--compare", "grpc"),
    )
    bare, plain, awaited, grpc = rows = document["results"][:4]
    assert [row["operations_per_sample"] for row in rows] == [64] * 4
    assert grpc["contender"] == "grpc.aio"
    for call in plain, awaited:
        assert call["ratios"] == ratios(call, [bare, grpc])


@pytest.mark.slow
def test_weights_on_limited_links_count_the_publishers_bytes(tmp_path, namespaces):
    arguments = ["--weights", "-np", "3", "--sizes", "2M", "--rounds", "1"]
    document, tables = measure(tmp_path, *arguments, "--limited-links", "200mbit")
    one, both, one_sparse, both_sparse = document["results"]
    assert (both["contender"], both["dtype"]) == ("2 subscribers", "bfloat16")
    assert both["ratios"] == ratios(both, [one])
    assert both_sparse["ratios"] == ratios(both_sparse, [one_sparse])
    assert both["publish_over_copy"] == both["publish_seconds"] / both["copy_seconds"]
    assert all(1 < row["sent_share"] < 1.5 for row in (one, both))
    assert all(0.01 < row["sent_share"] < 0.05 for row in (one_sparse, both_sparse))
    assert re.search(r"2 MiB +2 subscribers +1% ", tables)


SPOIL_SECOND_SIZE = """
from kungfu.weights import Subscriber
real = Subscriber.update
def update(self, state, timeout):
    version = real(self, state, timeout)
    state["weight"][1000:1001] ^= 1
    return version
Subscriber.update = update
"""


@pytest.mark.slow
def test_weights_on_one_host_are_checked_to_the_bit(tmp_path):
    result = run_bench(
        *("--weights", "-np", "3", "--sizes", "4,4K", "--dtype", "int8", "--rounds", "1"),
        variables=run_first_in_ranks(tmp_path, "127.0.0.1", SPOIL_SECOND_SIZE),
    )
    assert result.returncode == 1
    assert "publishing 4 KiB to 1 subscriber on rank 1: element 1000 has" in result.stderr
    assert re.search(r"4 B +2 subscribers +100% ", result.stdout)
    assert "sent, %" not in result.stdout


@pytest.mark.slow
def test_every_strategy_and_bus_bandwidth_on_three_ranks(tmp_path):
    document, tables = measure(
        *(tmp_path, "-H", "127.0.0.1:2,127.0.0.2", "--strategy", "all", "--dtype", "bfloat16"),
        *("--tune", tmp_path / "tuning.json"),
        *("--collective", "all_reduce,all_gather,broadcast", "--sizes", "1000", *BRIEF),
    )
    assert column(document, "contender") == [f"kungfu {name}" for name in STRATEGY_NAMES]
    assert ("Ranks outnumber cores: 3 share" in tables) == (len(os.sched_getaffinity(0)) < 3)
    assert tables.endswith("Raise --rounds.\n") and len(document["verdict"]) == 3
    assert Tuning.load(tmp_path / "tuning.json") == Tuning()
    moved = {"all_reduce": 1000 * 4 / 3, "all_gather": 1002 * 2 / 3, "broadcast": 1000}
    for row in document["results"]:
        assert row["bus_bytes_per_second"] == pytest.approx(
            moved[row["collective"]] / row["seconds"]
        )


def test_every_form_of_call_on_both_kinds_of_array_and_a_model(tmp_path):
    document, _ = measure(
        *(tmp_path, "--calls", "all", "--arrays", "all", "--sizes", "64K", "--model", "resnet50"),
        *("--dtype", "int8", "--rounds", "1", "--budget", "1ms"),
    )
    forms = ["", " named", " async", " busy"]
    names = [f"kungfu{arrays}{form}" for arrays in ("", " shared") for form in forms]
    assert column(document, "contender") == names
    assert all(row["limit_seconds"] > 0 for row in document["results"])
    assert column(document, "bytes") == [65536, 25_557_032]
    assert [list(row["ratios"]) for row in document["results"][:3]] == [[], ["kungfu"], ["kungfu"]]


NOTE_ENCRYPTION = """
import os
from kungfu.cluster.environment import Settings
with open({!r}, "a") as file:
    print(Settings.from_environ(os.environ).encrypt, file=file)
"""


@pytest.mark.slow
def test_int8_against_plain(tmp_path):
    arguments = "--compression", "none,int8", "--sizes", "1M", "--dtype", "float16"
    document, _ = measure(tmp_path, *TWO_HOSTS, *arguments, *BRIEF)
    assert column(document, "contender") == ["kungfu", "kungfu int8"]


@pytest.mark.slow
def test_encrypted_links_against_plain_ones_whatever_the_variable(tmp_path):
    (seen := tmp_path / "seen").touch()
    variables = run_first_in_ranks(tmp_path, "kungfu", NOTE_ENCRYPTION.format(str(seen)))
    document, _ = measure(
        *(tmp_path, *TWO_HOSTS, "--links", "plain,encrypted", "--sizes", "1M", *BRIEF),
        variables=variables | {"KUNGFU_ENCRYPT": "on"},
    )
    plain, encrypted = document["results"]
    assert encrypted["contender"] == "kungfu encrypted"
    assert encrypted["ratios"] == ratios(encrypted, [plain])
    assert sorted(seen.read_text().split()) == ["False", "False", "True", "True"]


def test_a_waiting_contender_uses_no_cpu(mpi):
    of_other_tests = set(psutil.Process().children(recursive=True))
    with BenchJob.running([KUNGFU, Mpi(None)], HostLayout(Counter({"127.0.0.1": 2})), 60) as jobs:
        for job in jobs:
            Contender(job.library.name).measure(job, Case.of_size("all_reduce", "float32", 4, 2), 1)
        processes = set(psutil.Process().children(recursive=True)) - of_other_tests
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.5)
        assert len(processes) >= 6
        assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.05
    assert not any(process.is_running() for process in processes)


SPOIL_ONE_RESULT = """
import itertools, kungfu as kf
real, calls = kf.all_reduce, itertools.count(1)
def all_reduce(x, out):
    real(x, out=out)
    if x.size == 1024 and next(calls) == 70 and kf.rank() == 1:
        out[1000] += 1
kf.all_reduce = all_reduce
"""


def test_one_wrong_element_fails_the_run_and_keeps_earlier_sizes(tmp_path):
    variables = run_first_in_ranks(tmp_path, "kungfu", SPOIL_ONE_RESULT)
    result = run_bench("--sizes", "4,4K", *BRIEF, variables=variables)
    assert result.returncode == 1
    assert "wrong result of all_reduce of 4 KiB by kungfu on rank 1" in result.stderr
    assert "element 1000 of call 5 is" in result.stderr
    assert re.search(r"4 B +kungfu", result.stdout)
    assert "4 KiB" not in result.stdout
    assert "cut short" in result.stdout


MAXIMUM_FOR_SUM_AND_NO_KUNGFU = """
import sys, mpi4py
sys.modules["kungfu"] = sys.modules["kungfu.native"] = sys.modules["kungfu.collective"] = None
mpi4py.rc.initialize = False
from mpi4py import MPI
real = MPI.COMM_WORLD
class World:
    def __getattr__(self, name):
        return getattr(real, name)
    def Allreduce(self, source, target, op):
        real.Allreduce(source, target, MPI.MAX)
MPI.COMM_WORLD = World()
"""


def test_a_peer_runs_without_kungfu_and_is_checked_too(tmp_path, mpi):
    variables = run_first_in_ranks(tmp_path, "mpi", MAXIMUM_FOR_SUM_AND_NO_KUNGFU)
    result = run_bench("--sizes", "4", "--compare", "mpi", *BRIEF, variables=variables)
    assert result.returncode == 1
    assert re.search("wrong result of all_reduce of 4 B by (Open MPI|MPICH) on", result.stderr)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), 9)", "the kungfu job ended early"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_failing_rank_is_reported(tmp_path, fault, message):
    code = f"import os, kungfu as kf\nkf.init()\nkf.all_reduce = lambda x, out: {fault}"
    result = run_bench("--sizes", "4", variables=run_first_in_ranks(tmp_path, "kungfu", code))
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_job_that_hangs_meets_the_timeout(tmp_path):
    variables = run_first_in_ranks(tmp_path, "kungfu", "import time; time.sleep(100)")
    result = run_bench("--timeout", "1s", variables=variables)
    assert result.returncode == 1
    assert "the kungfu job did not start within 1 s" in result.stderr


@pytest.mark.slow
def test_startup(tmp_path, mpi):
    document, tables = measure(tmp_path, "--startup", "--rounds", "1", "--compare", "mpi")
    ours, peer = document["results"]
    assert ours["ratios"] == ratios(ours, [peer])
    assert len(ours["sockets"]) == 2
    assert min(ours["sockets"]) >= 2  # a listener, and a connection to the other rank
    assert "most sockets" in tables


BORROW_SHARED_PAGES = """
import mmap, kungfu as kf
real = kf.all_reduce
def all_reduce(x, out):
    with mmap.mmap(-1, (100 << 20) * kf.rank() + 1) as pages:
        for start in range(0, len(pages), 4096):
            pages[start] = 1
        real(x, out=out)
kf.all_reduce = all_reduce
"""


@pytest.mark.slow
def test_memory_counts_a_passing_peak_of_shared_pages_but_not_the_array(tmp_path):
    variables = run_first_in_ranks(tmp_path, "kungfu", BORROW_SHARED_PAGES)
    document, _ = measure(tmp_path, "--memory", "--sizes", "128M", variables=variables)
    (row,) = document["results"]
    assert 95 << 20 < row["calling_bytes"] <= row["joining_and_calling_bytes"] < 164 << 20


@pytest.mark.slow
def test_tuning_writes_the_thresholds_that_the_layout_uses(tmp_path):
    path = tmp_path / "tuning.json"
    document, tables = measure(tmp_path, *TWO_HOSTS, "--tune", path, *BRIEF)
    tuning = Tuning.load(path)
    assert tuning == Tuning(**document["settings"]["thresholds"])
    assert tuning.local_small_bytes == Tuning().local_small_bytes
    assert tuning.network_small_bytes != Tuning().network_small_bytes
    assert tuning.ring_block_bytes != Tuning().ring_block_bytes
    assert f"kungfu-run -tuning {path}" in tables


@pytest.mark.slow
def test_limited_links_limit_and_are_predicted(tmp_path, namespaces):
    arguments = ["-np", "3", "--sizes", "1536K", "--strategy", "ring"]
    require(importlib.util.find_spec("torch"), "torch")
    limits = ["--limited-links", "200mbit", "--rounds", "1", "--budget", "1ms"]
    document, tables = measure(tmp_path, *arguments, *limits, "--compare", "gloo")
    ours, gloo, plain = document["results"]
    assert plain["contender"] == "plain TCP"
    # 2 MiB cross each link, of which one burst may pass at once.
    assert min(ours["seconds"], gloo["seconds"], plain["seconds"]) > ((2048 - 128) << 10) / 25e6
    assert ours["share_of_plain_tcp"] == plain["seconds"] / ours["seconds"]
    assert "predicted" in tables
    prediction, _ = measure(tmp_path, *arguments, "--predict", "--bandwidth", "200mbit")
    assert ours["predicted_seconds"] == prediction["results"][0]["seconds"]


@pytest.mark.slow
def test_a_delay_is_measured_and_times_are_given_in_round_trips(tmp_path, namespaces):
    require(os.path.exists("/dev/net/tun"), "tun devices")
    links = "--limited-links", "200mbit", "--round-trip", "20ms"
    document, tables = measure(tmp_path, "-np", "3", "--sizes", "1M", *links, *BRIEF)
    ours, round_trip = document["results"][0], document["settings"]["round_trip_seconds"]
    assert round_trip >= 0.02 and "set to 20 ms" in tables
    assert 1 < ours["round_trips"] == ours["seconds"] / round_trip


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_namespace_outlives_the_command(tmp_path, namespaces, number):
    arguments = ["--limited-links", "100mbit", "--sizes", "4", "--rounds", "1000"]
    with started_bench(*arguments) as process:
        assert any("all_reduce" in line for line in process.stderr)
        descendants = process.children(recursive=True)
        made = {os.readlink(f"/proc/{child.pid}/ns/net") for child in descendants}
        assert len(made - {os.readlink("/proc/self/ns/net")}) == 3
        process.send_signal(number)
        process.wait(60)
    # A namespace with no name ends with its last process.
    deadline = time.monotonic() + 30
    while any(map(is_alive, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_host_that_is_another_machine(tmp_path, namespaces):
    with limited_hosts(2, 125e6) as layout:
        first, second = layout.enter_commands.values()
        shell = tmp_path / "shell"
        shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(second)} sh -c "$*"\n')
        shell.chmod(0o755)
        # Only ssh's own name for the second host leads there, and the file can be read only once.
        shell.write_text(shell.read_text().replace("shift", '[ "$3" = far ] && shift 3 || exit'))
        os.mkfifo(hostfile := tmp_path / "hosts")
        text = "{}\n{} public_addr=far port=2222\n".format(*layout.hosts)
        threading.Thread(target=hostfile.write_text, args=[text], daemon=True).start()
        document, _ = measure(
            *(tmp_path, "-hostfile", hostfile, "-rsh", shell, "--sizes", "4K", *BRIEF),
            entrance=first,
        )
    assert list(document["hosts"]) == list(layout.hosts)
    assert column(document, "case") == ["4 KiB"]
