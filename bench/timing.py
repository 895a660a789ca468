"""Contenders, and the times that they take."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from kungfu.bench._control import ControlMessage
from kungfu.bench.launching import KUNGFU, BenchJob, Library
from kungfu.bench.reporting import ResultRow
from kungfu.bench.workload import ONE_WAY, Case, Variant

__all__ = ["Contender", "Timings", "rotated", "sample_seconds"]

T = TypeVar("T")


class Contender(NamedTuple):
    """One way to run a case. Its methods take a running job of its library."""

    name: str
    library: Library = KUNGFU
    variant: Variant = Variant()

    def ask(self, job: BenchJob, do: str, case: Case, samples: int) -> list[ControlMessage]:
        what = f"{case.collective} of {case.label} by {self.name}"
        return job.ask(what, do, case=case, variant=self.variant, samples=samples)

    def measure(self, job: BenchJob, case: Case, samples: int) -> list[float]:
        return sample_seconds(case, self.ask(job, "measure", case, samples), job.has_one_clock)


def sample_seconds(case: Case, replies: list[ControlMessage], has_one_clock: bool) -> list[float]:
    """Each sample's seconds per operation."""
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


class Timings(list[list[float]]):
    """The seconds of every sample, by round."""

    @property
    def round_medians(self) -> list[float]:
        return [statistics.median(samples) for samples in self]

    @property
    def median(self) -> float:
        return statistics.median(self.round_medians)

    def columns(self) -> ResultRow:
        ordered = sorted(sample for samples in self for sample in samples)
        return {
            "seconds": self.median,
            "p99_seconds": ordered[math.ceil(len(ordered) * 99 / 100) - 1],
            "round_seconds": self.round_medians,
            "samples": len(ordered),
        }


def rotated(contenders: Sequence[T], round_number: int) -> list[T]:
    """The contenders in a round's order. Each round starts with another."""
    first = round_number % len(contenders)
    return [*contenders[first:], *contenders[:first]]
