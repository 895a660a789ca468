"""Elastic jobs with a launcher on each host."""

import os
import signal

import pytest

from kungfu.cli import ctl
from kungfu.cli.store import find_local_jobs
from support.services import etcd_server, redis_server
from support.sshd import two_machines

SECRET = {"KUNGFU_JOB_SECRET": "open sesame"}


def test_launchers_join_and_leave_the_first_one(launcher, port):
    def start(host):
        flags = f"-min-np 1 -H 127.0.0.1,127.0.0.2 -port {port} -self 127.0.0.{host}"
        return launcher.train(flags, env=SECRET)

    # -np 1 leaves the second listed host idle, until it comes as a newcomer.
    spare, first = start(2), start(1)
    first.entered(0, [0])
    launcher.wait_until(lambda: find_local_jobs(None, spare.process.pid))
    spare.process.terminate()
    assert "asked for" not in first.out and not spare.wait().lines
    second = start(2)
    assert second.entered(1, [0, 1])["step"] > 0

    first.process.terminate()
    assert second.entered(1, [1])["undone"] == 0
    first.wait_for("this launcher serves the job's store, so it stays")
    assert [end["final_rank"] for end in first.reports("final_rank")] == [-1]
    first.process.kill()
    assert "lost the launcher that served the job's store" in second.wait(1).err


@pytest.mark.slow
@pytest.mark.parametrize("server", [redis_server, etcd_server])
def test_the_first_launcher_may_be_lost(launcher, server, capfd):
    with server(launcher.folder) as url:

        def start(host, env=SECRET):
            flags = f"-min-np 1 -self 127.0.0.{host} -rendezvous {url} -job-id resnet"
            return launcher.train(flags, env=env)

        first = start(1)
        first.entered(0, [0])
        assert "runs with another secret" in start(3, {}).wait(1).err
        assert "another -encrypt" in start(3, SECRET | {"KUNGFU_ENCRYPT": "1"}).wait(1).err
        second = start(2)
        step = second.entered(1, [0, 1])["step"]
        first.process.kill()
        assert second.entered(1, [1])["step"] >= step > 0
        resize = ["resize", "1", "-rendezvous", url, "-job-id", "resnet"]
        assert ctl.main(resize) == 0
        launcher.finish_training(second)
        assert ctl.main(resize) == 1
        assert "no elastic job runs in that store" in capfd.readouterr().err


@pytest.mark.slow
def test_a_launcher_that_was_frozen_finds_itself_dropped(launcher, port):
    flags = f"-q -np 2 -min-np 1 -slots 1 -rendezvous tcp://127.0.0.1:{port}"
    program = ["sh", "-c", "echo pid $$; exec sleep 100"]
    first = launcher.start(flags, program, env={"KUNGFU_LINK_TIMEOUT": "1s"})
    first.wait_for("waiting for more launchers: the job has 1 slot and starts with 2 workers")
    second = launcher.start(flags, program).wait_for("] pid ")
    second.process.send_signal(signal.SIGSTOP)
    first.wait_for("was lost: its launcher has been silent for 4 s")
    second.process.send_signal(signal.SIGCONT)
    assert "the job went on without this launcher" in second.wait(1).err
    assert not os.path.exists(f"/proc/{second.lines[0].split()[1]}")

    # The launcher that serves the store takes the job with it, and the others hear why.
    third = launcher.start(flags, program).wait_for("] pid ")
    first.process.send_signal(signal.SIGINT)
    assert "stopped by SIGINT" in third.wait(1).err
    first.wait(1)


def test_launchers_on_two_machines_need_addresses_that_both_can_reach(launcher):
    program = ["sh", "-c", "echo at $KUNGFU_SELF_SPEC; exec sleep 100"]
    with two_machines() as (near, far):
        flags = f"-q -min-np 1 -rendezvous file://{launcher.folder}/store -job-id resnet"
        private = launcher.start(flags, program, enter=near.enter).wait_for("at 127.0.0.1:0")
        refused = launcher.start(flags, "-nic wire", program, enter=far.enter).wait(1)
        assert "cannot reach 127.0.0.1" in refused.err and "asked for" not in private.out

        # As on Debian, the first machine knows its own name only as loopback.
        flags = "-q -min-np 1 -rendezvous tcp://node1:4000"
        names = launcher.mock_names({"node1": ["127.0.1.1"]})
        first = launcher.start(flags, "-nic wire", program, enter=near.enter, env=names)
        first.wait_for(f"at {near.address}:0")
        names = launcher.mock_names({"node1": [near.address]})
        launcher.start(flags, program, enter=far.enter, env=names).wait_for(f"at {far.address}:0")
