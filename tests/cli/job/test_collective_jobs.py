"""Jobs whose workers really talk to each other."""

import signal

import pytest

from kungfu.cluster.hosts import this_process
from kungfu.cluster.rendezvous import loss_key, report_loss
from kungfu.cluster.stores import open_store

SUM = """
    import os, numpy as np, kungfu as kf
    total = kf.all_reduce(np.array([kf.rank() + 1]))
    print(kf.rank(), total[0], os.environ["KUNGFU_SELF_SPEC"].rpartition(":")[0])
"""


@pytest.mark.slow
def test_a_rank_may_work_long_after_the_others_left(launcher):
    script = """
        import time, numpy as np, kungfu as kf
        kf.all_reduce(np.ones(1))
        if kf.rank() == 0:
            time.sleep(5)
            print("finished")
    """
    job = launcher.start("-q -np 2", script=script).wait()
    assert (job.out, job.err) == ("[127.0.0.1.0::stdout] finished\n", "")


def test_two_jobs_with_default_flags_never_meet(launcher):
    def start(value, until):
        script = f"""
            import os, time, numpy as np, kungfu as kf
            totals = set()
            while True:
                total, done = kf.all_reduce(np.array([{value}, os.path.exists({until!r})]))
                print("summing") if not totals else time.sleep(0.01)
                totals.add(int(total))
                if done:
                    break
            print(totals)
        """
        return launcher.start("-np 2", script=script)

    ones = start(1, "finish")
    for _ in range(2):
        assert start(100, ".").wait().lines == ["summing", "summing", "{200}", "{200}"]
        ones.wait_for("] summing", 2)
    (launcher.folder / "finish").touch()
    assert ones.wait().lines == ["summing", "summing", "{2}", "{2}"]


@pytest.mark.parametrize("own_name", [{"box": ["127.0.1.1"]}, {}], ids=["loopback", "unknown"])
def test_peers_are_told_the_listed_addresses_whatever_the_hostname(launcher, own_name):
    names = launcher.mock_names(own_name, hostname="box")
    job = launcher.start("-np 2 -H 127.0.0.2,127.0.0.3", script=SUM, env=names)
    assert job.wait().lines == ["0 3 127.0.0.2", "1 3 127.0.0.3"]


@pytest.mark.parametrize(
    ("flags", "addresses"),
    [
        ("-H [::1]:2", ["[::1]", "[::1]"]),
        ("-H [::1],127.0.0.1", ["[::1]", "127.0.0.1"]),
        ("-H both:2 -ip-family 4", ["127.0.0.2", "127.0.0.2"]),
    ],
)
def test_ipv6(launcher, flags, addresses):
    names = launcher.mock_names({"both": ["::1", "127.0.0.2"]})
    job = launcher.start("-np 2", flags, script=SUM, env=names).wait()
    assert job.lines == [f"{rank} 3 {address}" for rank, address in enumerate(addresses)]


def test_a_name_that_lists_ipv6_first_while_only_ipv4_listens(launcher, port):
    names = launcher.mock_names({"both": ["::1", "127.0.0.2"]})
    flags = f"-np 2 -H both,127.0.0.3 -port {port}"
    first = launcher.start(flags, "-self both -ip-family 4", script=SUM, env=names)
    second = launcher.start(flags, "-self 127.0.0.3", script=SUM, env=names)
    assert first.wait().lines + second.wait().lines == ["0 3 127.0.0.2", "1 3 127.0.0.3"]


# Rank 1 leaves the job, and exits only after a launcher has heard of its victim's exit. For the
# process to be gone is not enough: that news may come second, as it does over a slow ssh.
SLOW_CULPRIT = """
    import os, numpy as np, kungfu as kf
    from kungfu.cluster import open_store
    backwards = kf.split(0, key=-kf.rank())  # The blame must not follow its numbers.
    if kf.rank() == 1:
        url, job_id = os.environ["KUNGFU_RENDEZVOUS"], os.environ["KUNGFU_JOB_ID"]
        store = open_store(url, job_id=job_id, timeout=30)
        kf.shutdown()
        assert store.wait({"exits": None}, timeout=30)
        os._exit(7)
    backwards.all_reduce(np.ones(1))
"""
BLAMED = "exited with status 7, and rank 0 failed because of that\n"


def test_the_lost_rank_is_blamed_though_its_victim_exits_first(launcher, sshd):
    names = launcher.mock_names({})
    job = launcher.start("-np 2 -H pet-name,127.0.0.1", sshd.flags, script=SLOW_CULPRIT, env=names)
    assert job.wait(7).err.endswith(f"[E] rank 1 on 127.0.0.1 {BLAMED}")


@pytest.mark.parametrize("store", ["-port {port}", "-rendezvous file://{folder} -job-id a"])
def test_separate_launchers_agree_on_the_blame(launcher, port, store):
    flags = "-np 2 -H 127.0.0.1,127.0.0.2 " + store.format(port=port, folder=launcher.folder)
    jobs = [launcher.start(flags, f"-self 127.0.0.{n}", script=SLOW_CULPRIT) for n in (1, 2)]
    for job in jobs:
        assert job.wait(7).err.endswith(f"[E] rank 1 on 127.0.0.2 {BLAMED}")


def test_an_earlier_jobs_reports_do_not_shift_the_blame(launcher):
    """Made in another PID namespace or on another host, they cannot be dated by their process."""
    url = f"file://{launcher.folder}"
    with open_store(url, job_id="again", secret=b"", timeout=5) as store:
        report_loss(store, 0, 2, [1])
        report, here = store.get(loss_key(0)), this_process().pid_space.encode()
        assert here in report
        store.set(loss_key(0), report.replace(here, b"elsewhere"))
    program = ["sh", "-c", "exit $((3 - 3 * RANK))"]
    job = launcher.start(f"-np 2 -rendezvous {url} -job-id again", program).wait(3)
    assert job.err == "[E] rank 0 on 127.0.0.1 exited with status 3\n"


@pytest.mark.parametrize(
    ("leaving", "status", "message"),
    [
        ("kf.barrier(); os.kill(os.getpid(), 9)", 128 + signal.SIGKILL, "was killed by SIGKILL"),
        ("sys.exit(0)", 1, "exited with status 0 while others needed it"),
    ],
    ids=["killed", "never-joins"],
)
def test_a_rank_that_is_missing_from_a_call(launcher, leaving, status, message):
    script = f"""
        import os, sys, numpy as np, kungfu as kf
        if os.environ["RANK"] == "2":
            {leaving}
        kf.barrier()
        kf.all_reduce(np.ones(1))
    """
    job = launcher.start("-np 3 -H 127.0.0.1,127.0.0.2:2", script=script).wait(status)
    assert f"[E] rank 2 on 127.0.0.2 {message}" in job.err


def test_torch_distributed_finds_its_way(launcher):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(x)
        print(dist.get_rank(), x.item())
        dist.destroy_process_group()
    """
    job = launcher.start("-np 2", script=script, env={"GLOO_SOCKET_IFNAME": "lo"}).wait()
    assert {"0 3", "1 3"} <= set(job.lines)
