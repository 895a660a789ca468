"""Times contenders in turn, round after round, so that a machine's noise affects them all alike.

A *contender* is one way to run a case: usually a job, and a variant of its calls.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol, TypeVar

from kungfu.bench._control import ControlMessage
from kungfu.bench.launching import BenchJob
from kungfu.bench.reporting import ProgressBar, ResultRow
from kungfu.bench.workload import ONE_WAY, Case

__all__ = [
    "Contender",
    "JobContender",
    "PlainTcpContender",
    "Timings",
    "Variant",
    "rotated",
    "sample_seconds",
    "time_in_rounds",
]


T = TypeVar("T")

_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class Variant:
    """How KungFu makes its calls: by which strategy, on which arrays, and in which form."""

    strategy: str | None = None  # None leaves the job's own
    arrays: str = "plain"
    calls: str = "blocking"
    thresholds: dict[str, int] | None = None

    def label(self, library: str) -> str:
        words = [library, self.strategy, self.arrays, self.calls]
        return " ".join(word for word in words if word and word not in ("plain", "blocking"))


class Contender(Protocol):
    name: str

    def measure(self, case: Case, samples: int) -> list[float]:
        """Each sample's seconds per operation."""


class JobContender:
    """Has a job make a case's calls in one variant."""

    def __init__(self, job: BenchJob, variant: Variant, name: str | None = None) -> None:
        self.job, self.variant = job, variant
        self.name = name or variant.label(job.library.name)

    def ask(self, do: str, case: Case, samples: int) -> list[ControlMessage]:
        what = f"{case.collective} of {case.label} by {self.name}"
        return self.job.ask(what, do, case=case, variant=asdict(self.variant), samples=samples)

    def measure(self, case: Case, samples: int) -> list[float]:
        return sample_seconds(case, self.ask("measure", case, samples), self.job.has_one_clock)


def sample_seconds(case: Case, replies: list[ControlMessage], has_one_clock: bool) -> list[float]:
    seconds = []
    all_starts = zip(*(reply["starts"] for reply in replies), strict=True)
    all_ends = zip(*(reply["ends"] for reply in replies), strict=True)
    for starts, ends in zip(all_starts, all_ends, strict=True):
        if case.collective in ONE_WAY and has_one_clock:
            # A root that leaves early and a receiver that comes late would both look quick.
            nanoseconds = max(ends) - min(starts)
        else:
            nanoseconds = max(end - start for start, end in zip(starts, ends, strict=True))
        seconds.append(nanoseconds / 1e9 / case.operations)
    return seconds


class PlainTcpContender:
    """Sends over one link as many bytes as the case must, so bus bandwidths compare directly."""

    name = "plain TCP"

    def __init__(self, job: BenchJob) -> None:
        self._job = job
        hosts = job.layout.host_of_each_rank
        host, port = job.ask(self.name, "listen", hosts=hosts, timeout=job.timeout)[1]["address"]
        job.ask(self.name, "connect", host=host, port=port)

    def measure(self, case: Case, samples: int) -> list[float]:
        nbytes = round(case.nbytes * case.bus_factor(self._job.layout.ranks))
        replies = self._job.ask(self.name, "stream", nbytes=nbytes, samples=samples)
        return list(replies[0]["seconds"])


@dataclass
class Timings:
    """The seconds of every sample, by round."""

    rounds: list[list[float]] = field(default_factory=list)

    @property
    def round_medians(self) -> list[float]:
        return [statistics.median(samples) for samples in self.rounds]

    @property
    def median(self) -> float:
        return statistics.median(self.round_medians)

    @property
    def count(self) -> int:
        return sum(map(len, self.rounds))

    def columns(self) -> ResultRow:
        return {
            "seconds": self.median,
            "p99_seconds": self.p99,
            "round_seconds": self.round_medians,
            "samples": self.count,
        }

    @property
    def p99(self) -> float:
        ordered = sorted(sample for samples in self.rounds for sample in samples)
        return ordered[math.ceil(len(ordered) * 99 / 100) - 1]


def rotated(contenders: Sequence[T], round_number: int) -> list[T]:
    """The contenders in a round's order. Each round starts with another."""
    first = round_number % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def time_in_rounds(
    case: Case, contenders: Sequence[Contender], rounds: int, budget: float, progress: ProgressBar
) -> dict[str, Timings]:
    """Times a case by contender. `budget` is the seconds of one turn, with refills and checks."""
    timings = {contender.name: Timings() for contender in contenders}
    sample_cost = {}
    title = f"{case.collective} {case.label}"

    def run(contender: Contender, samples: int) -> list[float]:
        start = time.perf_counter()
        seconds = contender.measure(case, samples)
        sample_cost[contender.name] = (time.perf_counter() - start) / samples
        return seconds

    for contender in contenders:
        progress.show(title, f"warming up {contender.name}")
        run(contender, 1)  # allocates, connects and plans
        run(contender, 1)
        if sample_cost[contender.name] * 32 < budget:
            run(contender, 16)  # the cost of one was mostly that of the command
    for number in range(rounds):
        for contender in rotated(contenders, number):
            progress.show(title, f"round {number + 1}, {contender.name}")
            samples = max(1, min(_MOST_SAMPLES, int(budget / sample_cost[contender.name])))
            # The first finds the caches as the previous contender left them.
            timings[contender.name].rounds.append(run(contender, 1 + samples)[1:])
    return timings
