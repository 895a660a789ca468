"""Times contenders in turn, round after round, so that a machine's moods touch them all alike."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kungfu.bench._cases import Case
from kungfu.bench._contenders import Contender
from kungfu.bench._progress import Progress

T = TypeVar("T")

_MOST_SAMPLES = 100_000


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

    @property
    def p99(self) -> float:
        ordered = sorted(sample for samples in self.rounds for sample in samples)
        return ordered[math.ceil(len(ordered) * 99 / 100) - 1]


def in_turn(contenders: Sequence[T], round_number: int) -> list[T]:
    """Each round starts with another contender."""
    first = round_number % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def race(
    case: Case, contenders: Sequence[Contender], rounds: int, budget: float, progress: Progress
) -> dict[str, Timings]:
    """`budget` is the seconds for one contender's round, refills and checks included."""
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
        for contender in in_turn(contenders, number):
            progress.show(title, f"round {number + 1}, {contender.name}")
            samples = max(1, min(_MOST_SAMPLES, int(budget / sample_cost[contender.name])))
            # The first finds the caches as the previous contender left them.
            timings[contender.name].rounds.append(run(contender, 1 + samples)[1:])
    return timings
