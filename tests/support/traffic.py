"""Ranks on hosts of their own, which run what a test tells them while it breaks their network.

Each is in a job, and has an embedded router too, so that one fault meets both.
"""

import asyncio
import functools
import json
import os
import runpy
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

import numpy as np
import uvloop

import kungfu as kf
from kungfu.transport import TLS, Kind, Router
from kungfu.transport.routing import stats_of
from support.jobs import ranks, report
from support.namespaces import bridged_hosts, distant_hosts
from support.reference import DTYPES, assert_same, ops_for, reduced, values

_DTYPES = [dtype for dtype in DTYPES if dtype != "bfloat16"]  # Slow to import.
_STRATEGIES = "AUTO", "AUTO", "RING", "STAR", "CLIQUE", "BINARY_TREE", "HALVING_DOUBLING"
# Arrays repeat with this period, which makes them cheap. No buffer's size is a multiple of it.
_PERIOD = 4099


class Member:
    """A rank's side. Every rank draws the same calls, and can work out every other's inputs."""

    def __init__(self, folder, addresses, seed, stack):
        self.folder, self.random = Path(folder), Random(seed)
        self.rank, self.size = kf.rank(), kf.size()
        self.peers = [f"{address}:7000" for address in addresses]
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        timeout = float(os.environ["KUNGFU_LINK_TIMEOUT"])
        options = {"link_timeout": timeout, "encrypt": "KUNGFU_ENCRYPT" in os.environ}
        if "KUNGFU_TLS_CA" in os.environ:
            options["tls"] = TLS(*(os.environ[f"KUNGFU_TLS_{x}"] for x in ("CERT", "KEY", "CA")))
        self.router = Router(self.peers[self.rank], **options)
        self._calls_made, self._calls_run = Counter(), Counter()
        self.router.serve("count", self._count)
        self.submit(self.router.start()).result()
        stack.callback(lambda: self.submit(self.router.close()).result())

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _count(self, peer, data):
        self._calls_run[peer] += 1
        return [self._calls_run[peer], data]

    def link_faults(self):
        """Resumes and bad records: of the job's router, and of the embedded one."""
        routers = kf._core.session_of(kf._core.join_world())._router, self.router
        counts = [[(0, 0), *stats_of(router).link_faults.values()] for router in routers]
        return [np.sum(each, axis=0).tolist() for each in counts]

    def play(self, largest, may_regroup):
        """Plays rounds of calls, of up to `largest` bytes, until the test says to stop."""
        with open(self.folder / f"checked{self.rank}", "ab", buffering=0) as tally:
            while True:
                tally.write(b"." * self._play_round(largest, may_regroup))
                if kf.all_reduce((self.folder / "stop").exists(), op="max"):
                    return kf.set_strategy("AUTO")

    def _play_round(self, largest, may_regroup):
        random, group = self.random, kf
        if random.random() < 0.2:
            kf.set_strategy(random.choice(_STRATEGIES))
        if may_regroup and random.random() < 0.05:
            group = kf.new_group(range(self.size))
        payloads = [self._draw_arrays(largest, "uint8")[1] for _ in range(random.randint(1, 3))]
        streamed = self.submit(self._stream(payloads, random.choice(list(Kind))))
        calls = [self._start_call(group, largest) for _ in range(random.randint(1, 6))]
        for name, wait, expected in calls:
            if expected is None:
                assert wait() is None, name
            else:
                assert_same(wait(), expected, name)
        if group is not kf:
            group.close()
        return sum(expected is not None for *_, expected in calls) + streamed.result()

    def _draw_arrays(self, largest, dtype, op="sum"):
        """Functions that give the reduction, and a rank's input, with one row for each rank."""
        serial = self.random.getrandbits(32)
        blocks = [values(serial + rank, _PERIOD, dtype, op) for rank in range(self.size)]
        length = int(largest ** self.random.random()) // (self.size * blocks[0].itemsize)
        shape = self.size, max(length, 1)
        return lambda: np.resize(reduced(blocks, op), shape), lambda r: np.resize(blocks[r], shape)

    def _start_call(self, group, largest):
        """Returns the call's name, a function that waits for its result, and NumPy's result."""
        random, rank, everyone = self.random, self.rank, range(self.size)
        dtype, root = random.choice(_DTYPES), random.choice(everyone)
        op, step = random.choice(ops_for(dtype)), random.choice(everyone[1:])
        total, x = self._draw_arrays(largest, dtype, op)
        ends = {"dst": (rank + step) % self.size, "src": (rank - step) % self.size}
        calls = {
            "all_reduce": ({"op": op}, total),
            "sendrecv": (ends, lambda: x(ends["src"])),
            "reduce": ({"op": op, "root": root}, lambda: total() if rank == root else None),
            "reduce_scatter": ({"op": op}, lambda: total()[rank : rank + 1]),
            "broadcast": ({"root": root}, lambda: x(root)),
            "all_gather": ({}, lambda: np.stack([*map(x, everyone)])),
            "gather": ({"root": root}, lambda: calls["all_gather"][1]() if rank == root else None),
            "scatter": ({"root": root}, lambda: x(root)[rank]),
            "all_to_all": ({}, lambda: np.stack([x(other)[rank] for other in everyone])),
        }
        name = random.choice([*calls, *["all_reduce", "sendrecv"] * 2])
        options, expected = calls[name]
        if random.random() < 0.5:
            return name, getattr(group, f"{name}_async")(x(rank), **options).wait, expected()
        result = getattr(group, name)(x(rank), **options)
        return name, lambda: result, expected()

    async def _stream(self, payloads, kind):
        """Sends to and receives from every embedded router. One name shows any change of order."""
        if kind == Kind.CONTROL:
            payloads = [lambda rank, x=x: x(rank)[:, :1000] for x in payloads]

        async def send(other):
            for x in payloads:
                await self.router.send(self.peers[other], "x", x(self.rank), kind=kind)

        async def receive(other):
            for x in payloads:
                data = await self.router.recv(self.peers[other], "x", kind=kind)
                assert_same(np.frombuffer(data, "uint8"), x(other).ravel(), "Router.recv")

        async def call(other):
            """The count shows a call that ran twice."""
            self._calls_made[other] += 1
            x = payloads[0](self.rank)
            count, echo = await self.router.call(self.peers[other], "count", x)
            assert count == self._calls_made[other]
            assert_same(echo, x, "Router.call")

        others = [other for other in range(self.size) if other != self.rank]
        await asyncio.gather(*map(send, others), *map(receive, others), *map(call, others))
        return len(payloads) * len(others)


def _obey(folder, addresses, seed):
    load = functools.cache(runpy.run_path)
    with open(f"{folder}/orders{kf.rank()}") as orders, ExitStack() as stack:
        member = Member(folder, addresses, seed, stack)
        for path, name, arguments in map(json.loads, orders):
            if path is None:
                return
            function = getattr(Member, name, None) or load(path)[name]
            report("done", result=function(member, *arguments))


def soon(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return result


class Job:
    """The test's side. An order is a function that takes the rank's `Member`."""

    def __init__(self, folder, hosts, ranks, pipes):
        self.folder, self.hosts, self.ranks, self._pipes = Path(folder), hosts, ranks, pipes
        self._everyone, self._orders, self._may_end = range(len(ranks)), [0] * len(ranks), set()

    @property
    def output(self):
        return "".join(f"\nRank {i}:\n{rank.output[-3000:]}" for i, rank in enumerate(self.ranks))

    def until(self, condition, what, timeout=60):
        def check():
            ended = {i for i, rank in enumerate(self.ranks) if rank.process.poll() is not None}
            result = condition()
            assert result or ended <= self._may_end, f"{ended} ended before {what}:{self.output}"
            return result

        assert soon(check, timeout), f"no {what}:{self.output}"

    def start(self, function, *arguments, on=None):
        order = [function.__code__.co_filename, function.__name__, arguments]
        for rank in on or self._everyone:
            self._orders[rank] += 1
            print(json.dumps(order), file=self._pipes[rank], flush=True)

    def results(self, on=None):
        """Of each rank's last order."""

        def result(rank):
            done = functools.partial(self.ranks[rank].reports, "done")
            self.until(lambda: len(done()) == self._orders[rank], f"result from rank {rank}")
            return done()[-1]["result"]

        return [result(rank) for rank in on or self._everyone]

    def run(self, function, *arguments, on=None):
        self.start(function, *arguments, on=on)
        return self.results(on)

    def dismiss(self, rank):
        """Lets it exit after its orders."""
        self._may_end.add(rank)
        print("[null, null, null]", file=self._pipes[rank], flush=True)

    def finish(self):
        for rank in self._everyone:
            self.dismiss(rank)
        for rank in self.ranks:
            assert rank.process.wait(60) == 0, self.output

    def _count(self, peer, data):
        self._calls_run[peer] += 1
        return [self._calls_run[peer], data]

    def link_faults(self):
        """Resumes and bad records, each by rank and router."""
        return np.moveaxis(self.run(Member.link_faults), -1, 0)

    def checked(self):
        """How many results each rank has found equal to NumPy's."""
        return np.array([(self.folder / f"checked{i}").stat().st_size for i in self._everyone])

    def advance(self, results=1):
        """Waits until every rank has checked so many more."""
        before = self.checked()
        self.until(lambda: (self.checked() >= before + results).all(), "progress")

    @contextmanager
    def busy(self, largest=1 << 20, may_regroup=False):
        (self.folder / "stop").unlink(missing_ok=True)
        self.start(Member.play, largest, may_regroup)
        yield
        self.advance()
        (self.folder / "stop").touch()
        self.results()


@contextmanager
def job_on_hosts(count, *, link_timeout=30, seed=0, env=None, round_trip=0):
    """Yields once the ranks have joined, and have played enough to open most connections."""
    env = {"KUNGFU_LINK_TIMEOUT": str(link_timeout), **(env or {})}
    with ExitStack() as stack:
        hosts = stack.enter_context(
            distant_hosts(count, round_trip) if round_trip else bridged_hosts(count)
        )
        folder, pipes = stack.enter_context(tempfile.TemporaryDirectory()), []
        for rank in range(count):
            Path(folder, f"checked{rank}").touch()
            os.mkfifo(path := f"{folder}/orders{rank}")
            pipes.append(stack.enter_context(open(os.open(path, os.O_RDWR), "w")))
        addresses, prefixes = [host.address for host in hosts], [host.prefix for host in hosts]
        started = ranks(_obey, addresses, folder, addresses, seed, env=env, prefixes=prefixes)
        job = Job(folder, hosts, stack.enter_context(started), pipes)
        with job.busy(1000):
            job.advance(1 if round_trip else 50)
        yield job
