"""`make chaos`: resets, outages and damaged bytes at random, with every result checked by NumPy.

The seed fixes the calls and the choices. Where each fault lands in a call is up to the clock.
"""

import argparse
import time
from collections import Counter
from random import Random

from support.traffic import job_on_hosts, soon

# The longest with which a dark flow is still dialled again after 2 s.
_LINK_TIMEOUT = 12


class Faults:
    """Each returns whether it is known to have happened."""

    def __init__(self, job, seed):
        self.job, self.random = job, Random(seed)
        self.weights = {
            self.reset_one: 30,
            self.reset_all: 15,
            self.damage: 40,
            self.short_outage: 10,
            self.long_outage: 0.7,
            self.dark_flow: 0.7,
        }

    def reset_one(self, host):
        connections = host.connections()
        return connections and host.reset(self.random.choice(connections))

    def reset_all(self, host):
        return host.reset()

    def damage(self, host):
        # Headers and small packets as often as the depths of a payload.
        offset = self.random.randrange(self.random.choice([24, 100, 1400, 30_000]))
        with host.damage(offset=offset, packets=self.random.randint(1, 3)) as damage:
            return soon(lambda: damage.packets, 0.5)

    def short_outage(self, host):
        return self._outage(host, self.random.uniform(0, 0.3))

    def long_outage(self, host):
        """Long enough that links give up their sockets."""
        return self._outage(host, self.random.uniform(2, 5))

    def _outage(self, host, seconds):
        def retransmissions():
            return sum(each.retransmissions for each in self.job.hosts)

        before = retransmissions()
        host.go_dark()
        time.sleep(seconds)
        has_lost_packets = soon(lambda: retransmissions() > before, 0.5)
        host.come_back()
        return has_lost_packets

    def dark_flow(self, host):
        if not (connections := host.connections()):
            return False
        connection = self.random.choice(connections)
        with host.darken(connection) as dark:
            self.job.until(lambda: connection not in host.connections(), "end of a dark flow")
            return dark.packets


def chaos(faults, seed, *, ranks=3, encrypt=False, largest=32 << 20, say=lambda text: None):
    env, done = {"KUNGFU_ENCRYPT": "1"} if encrypt else {}, Counter()
    with job_on_hosts(ranks, link_timeout=_LINK_TIMEOUT, seed=seed, env=env) as job:
        run = Faults(job, seed)
        with job.busy(largest, may_regroup=True):
            while done.total() < faults:
                # The faults of a burst meet links that are still resuming.
                burst = min(run.random.randint(1, 4), faults - done.total())
                chosen = run.random.choices([*run.weights], [*run.weights.values()], k=burst)
                # Two in a row could add up to the link timeout.
                while chosen.count(run.long_outage) > 1:
                    chosen.remove(run.long_outage)
                names = [x.__name__ for x in chosen if x(run.random.choice(job.hosts))]
                done.update(names)
                say(f"{done.total():4} {' '.join(names)}")
                job.advance()
        resumes, bad_records = job.link_faults()
        job.finish()
        say(
            f"Confirmed faults: {dict(done)}\nThe ends of links counted {resumes.sum()} resumes "
            f"and {bad_records.sum()} bad records. All {job.checked().sum()} results equal NumPy's."
        )
    return done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    # With more, the reference's sums would depend on their order.
    parser.add_argument("--ranks", type=int, default=3, choices=range(3, 9))
    parser.add_argument("--encrypt", action="store_true")
    chaos(**vars(parser.parse_args()), say=lambda text: print(text, flush=True))
