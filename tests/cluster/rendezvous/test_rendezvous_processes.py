"""Ranks as processes, started by hand, that crash, fork, and run where pids cannot be seen."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from kungfu.cluster.rendezvous import lost_reports
from support import require_program, require_root
from support.services import clean_environ, running, wait_until

# Prints what it found, then runs each line of its input.
RANK = """
import os, sys, time
from kungfu.cluster import RendezvousError, open_store
from kungfu.cluster.environment import Settings, discover_job
from kungfu.cluster.rendezvous import Rendezvous, mark_exited
job = discover_job(os.environ)
rendezvous = Rendezvous(job, Settings.from_environ(os.environ))
try:
    print(*rendezvous.exchange(f"{sys.argv[1]}:{job.rank}"), flush=True)
except RendezvousError as error:
    print(error.ranks, error.lost, error, flush=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""
CHILD = "rendezvous.abandon_after_fork(), rendezvous.report_lost([9]), rendezvous.close()"
FORK_AND_EXIT = f"assert os.waitpid(os.fork() or ({CHILD}, sys.exit()), 0)[1] == 0"


class Rank:
    def __init__(self, process):
        self.process = process

    def read(self):
        return self.process.stdout.readline().strip()

    def run(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.read() == "done"

    def crash(self):
        self.process.kill()
        # The end of its output, since the rank may be a child of the process that we killed.
        self.process.stdout.read()


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(place, rank, size, label, far=False, **variables):
            """A far rank has a pid namespace of its own, like one on another machine."""
            prefix = []
            if far:
                require_root()
                prefix = [require_program("unshare"), "--pid", "--kill-child", "--mount-proc"]
            environ = clean_environ(
                KUNGFU_RANK=rank,
                KUNGFU_SIZE=size,
                KUNGFU_HOST="127.0.0.1",
                KUNGFU_RENDEZVOUS=place.url,
                KUNGFU_JOB_ID=place.job_id,
                KUNGFU_JOB_SECRET=place.secret.decode(),
                **{"KUNGFU_JOIN_TIMEOUT": 60} | variables,
            )
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            command = [*prefix, sys.executable, "-P", "-c", RANK, label]
            return Rank(stack.enter_context(running(command, env=environ, **pipes)))

        yield start


def await_key(place, key, other_than=None):
    with place.open() as store:
        return wait_until(lambda: store.wait({key: other_than}, 1).get(key), key)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "far"), [("redis", False), ("etcd", False), ("file", True)], indirect=["place"]
)
def test_a_live_job_keeps_its_id_and_a_crashed_one_does_not(place, start, far):
    first = [start(place, rank, 2, "first", far) for rank in range(2)]
    assert [rank.read() for rank in first] == ["first:0 first:1"] * 2
    first[0].run(FORK_AND_EXIT)
    for rival in [start(place, rank, 2, "rival", far) for rank in range(2)]:
        assert "is claimed twice: process" in rival.read()
    # The first job's rank 1 plays its launcher too, and leaves every kind of key behind.
    first[1].run("store = open_store(job.rendezvous, job_id=job.job_id, timeout=30)")
    first[1].run("rendezvous.report_lost([0]); mark_exited(store, 0); store.close()")
    for rank in first:
        rank.crash()
    with place.open() as store:
        old_arrival = store.get("arrival/1")
        again = [start(place, 1, 2, "again", far)]
        await_key(place, "arrival/1", old_arrival)
        again.append(start(place, 0, 2, "again", far))
        assert [rank.read() for rank in again] == ["again:0 again:1"] * 2
        assert lost_reports(store) == {}


@pytest.mark.parametrize("place", ["file"], indirect=True)
def test_ranks_that_died_while_waiting_count_as_missing_and_can_be_restarted(place, start):
    dead = [start(place, rank, 3, "dead") for rank in range(2)]
    await_key(place, "seat/1")
    for rank in dead:
        rank.crash()
    assert start(place, 2, 3, "late", KUNGFU_JOIN_TIMEOUT=0.2).read().startswith("(0, 1) False")

    with place.open() as store:
        old_seat = store.get("seat/1")
    leader, doomed = start(place, 0, 3, "new"), start(place, 1, 3, "doomed")
    await_key(place, "seat/1", old_seat)
    doomed.crash()
    rest = [start(place, rank, 3, "new") for rank in (2, 1)]
    assert [rank.read() for rank in [leader, *rest]] == ["new:0 new:1 new:2"] * 3


def test_ctrl_c_ends_the_wait_and_the_others_learn_that_their_server_left(unserved, start):
    ranks = [start(unserved, rank, 4, "a") for rank in range(3)]
    for rank in (1, 2):
        await_key(unserved, f"seat/{rank}")
    for rank in (2, 0):
        ranks[rank].process.send_signal(signal.SIGINT)
        assert ranks[rank].read() == "interrupted"
    ranks[0].run("rendezvous.close()")
    assert ranks[1].read().startswith("(0,) True rank 0 left before")


def test_a_forked_child_neither_disturbs_its_parent_nor_keeps_its_address(unserved, start):
    ranks = [start(unserved, rank, 2, "first") for rank in range(2)]
    assert [rank.read() for rank in ranks] == ["first:0 first:1"] * 2
    for rank, other in zip(ranks, (1, 0), strict=True):
        rank.run(FORK_AND_EXIT)
        rank.run(f"rendezvous.report_lost([{other}])")
    with unserved.open() as store:
        assert lost_reports(store) == {0: (1,), 1: (0,)}

    # This child answers in its parent's place, and stays until the test closes its input.
    ranks[0].run("os.fork() and os.kill(os.getpid(), 9); rendezvous.abandon_after_fork()")
    ranks[0].process.wait()
    again = [start(unserved, rank, 2, "again") for rank in range(2)]
    assert [rank.read() for rank in again] == ["again:0 again:1"] * 2


@pytest.mark.parametrize("unserved", ["tcp"], indirect=True)
@pytest.mark.slow
def test_a_frozen_server_is_late_not_lost_and_holds_nobody_up(unserved, start):
    leader = start(unserved, 0, 3, "a")
    await_key(unserved, "round")
    follower = start(unserved, 1, 3, "a", KUNGFU_JOIN_TIMEOUT=3)
    await_key(unserved, "seat/1")
    leader.process.send_signal(signal.SIGSTOP)
    error = follower.read()
    assert error.startswith("(0,) False rank 1 gave up") and "does not answer" in error
    follower.run("rendezvous.report_lost([0]); rendezvous.close()")
