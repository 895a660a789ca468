"""`make churn`: kills, joins and resizes at random, then checks the job's weights.

The seed fixes the choices. Where each one lands in a step or a recovery is up to the clock.
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from functools import partial

from support.elastic import SETBACK, elastic_job, kill_tree

HOSTS, SLOTS = (1, 2, 3), 2
PROGRAMS = {
    "numpy": ["train"],
    "ddp": ["train_with_torch", False],
    "fsdp": ["train_with_torch", True],
}
_FLAGS = ["-np", SLOTS, "-min-np", 1, "-max-np", len(HOSTS) * SLOTS, "-heartbeat-timeout"]


class Churn:
    """No action touches the `keeper`, since a job cannot outlive the last holder of its state."""

    def __init__(self, job, seed):
        self.job, self.random, self.done = job, random.Random(seed), Counter()

    def act(self):
        record = self.settle()
        self.keeper = self.random.choice(record.live_members)
        others = [worker for worker in record.live_members if worker is not self.keeper]
        running = [host for host in HOSTS if self.is_running(host)]
        foreign = [host for host in running if f"127.0.0.{host}" != self.keeper.host]
        absent = [host for host in HOSTS if host not in running]
        has_room = len(record.members) < record.slots
        choices = {
            self.resize: 4,
            self.resize_twice: 1,
            self.kill: 3 * bool(others),
            self.kill_during_recovery: 4 * (len(others) > 1),
            self.kill_during_growth: 2 * has_room,
            self.kill_host: bool(foreign),
            self.drain_host: bool(foreign),
            self.add_host: 5 * bool(absent),
        }
        (action,) = self.random.choices(list(choices), list(choices.values()))
        action(record, others=others, foreign=foreign, absent=absent)
        self.done[action.__name__] += 1
        return action.__name__

    def is_running(self, host):
        return host in self.job.launchers and self.job.launchers[host].poll() is None

    def settle(self):
        """Waits until the job trains at the size that it should have."""

        def settled():
            record = self.job.registry.read()
            if record is None or record.joiners or record.has_planned_change:
                return None
            hosts = {f"127.0.0.{host}" for host in HOSTS if self.is_running(host)}
            is_whole = len(record.workers) == len(record.members) == min(record.size, record.slots)
            has_stepped = self.job.reports("stepped", version=record.version)
            has_hosts = sorted(hosts) == sorted(host.name for host in record.hosts)
            return is_whole and has_hosts and len(has_stepped) == len(record.members) and record

        return self.job.until(settled, "settled job", timeout=60)

    def await_version(self, record):
        """Returns somewhere in the forming of the next version."""
        deadline = time.monotonic() + 120
        while (latest := self.job.registry.read()).version == record.version:
            assert time.monotonic() < deadline, self.job.output[-8000:]
            time.sleep(0.002)
        time.sleep(self.random.choice([0, 0.005, 0.01, 0.02, 0.04]))
        return latest

    def resize(self, record, **_):
        self.job.resize(self.random.randint(1, record.slots))

    def resize_twice(self, record, **_):
        self.resize(record)
        time.sleep(self.random.uniform(0, 0.1))
        self.resize(record)

    def kill(self, record, others, **_):
        self.job.signal(self.random.choice(others).id)
        self.await_version(record)

    def kill_during_recovery(self, record, others, **_):
        first, second = self.random.sample(others, 2)
        self.job.signal(first.id)
        self.await_version(record)
        self.job.signal(second.id)
        self.await_exit(second)

    def kill_during_growth(self, record, **_):
        self.job.resize(self.random.randint(len(record.members) + 1, record.slots))
        members = self.await_version(record).live_members
        victim = self.random.choice([each for each in members if each.id != self.keeper.id])
        self.job.signal(victim.id)
        self.await_exit(victim)

    def await_exit(self, worker):
        self.job.until(lambda: worker.id not in self.job.registry.read().workers, "exit")

    def kill_host(self, record, foreign, **_):
        kill_tree(self.job.launchers[self.random.choice(foreign)])

    def drain_host(self, record, foreign, **_):
        launcher = self.job.launchers[self.random.choice(foreign)]
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(120) == 0, self.job.output[-8000:]

    def add_host(self, record, absent, **_):
        self.job.launch(self.random.choice(absent), *self.flags)


def churn(folder, events, seed, *, program="numpy", silence="5s", say=lambda text: None):
    with elastic_job(folder, *PROGRAMS[program]) as job:
        run = Churn(job, seed)
        run.flags = [*_FLAGS, silence]
        for host in HOSTS:
            job.launch(host, *run.flags)
            run.settle()
        for number in range(1, events + 1):
            before = job.output.count(SETBACK)
            say(f"{number:4} {(action := run.act())}")
            run.settle()
            # Only two losses in a row can take both copies of a shard.
            has_gone_back = job.output.count(SETBACK) > before
            assert not has_gone_back or action == "kill_during_recovery", job.output[-8000:]
        record = run.settle()
        job.finish(*(host for host in HOSTS if run.is_running(host)))
        error = job.check_weights(len(record.members))
        assert not job.reports("error"), "a worker that nobody killed was dropped"
        say(
            f"{dict(run.done)}\n{record.version + 1} memberships, {record.next_id} workers, "
            f"{job.reports('finished')[0]['step']} steps, {job.output.count(SETBACK)} returns to a "
            f"checkpoint. The weights are identical on all {len(record.members)} ranks, and "
            f"within {error:.1e} of an undisturbed run."
        )
        return run.done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    options, say = parser.parse_args(), partial(print, flush=True)
    for program in options.programs:
        with tempfile.TemporaryDirectory(prefix="kungfu-churn-") as folder:
            say(program)
            churn(folder, options.events, options.seed, program=program, say=say)
