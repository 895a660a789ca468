"""A contender is one way to run a case: a job, and a variant of its calls."""

from dataclasses import asdict, dataclass
from typing import Protocol

from kungfu.bench._cases import ONE_WAY, Case
from kungfu.bench._channel import Message
from kungfu.bench._job import Job


@dataclass(frozen=True)
class Variant:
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


class Calls:
    def __init__(self, job: Job, variant: Variant, name: str | None = None) -> None:
        self.job, self.variant = job, variant
        self.name = name or variant.label(job.library.name)

    def ask(self, do: str, case: Case, samples: int) -> list[Message]:
        what = f"{case.collective} of {case.label} by {self.name}"
        return self.job.ask(what, do, case=case, variant=asdict(self.variant), samples=samples)

    def measure(self, case: Case, samples: int) -> list[float]:
        return sample_seconds(case, self.ask("measure", case, samples), self.job.has_one_clock)


def sample_seconds(case: Case, replies: list[Message], has_one_clock: bool) -> list[float]:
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


class PlainTcp:
    """Sends over one link as many bytes as the case must, so bus bandwidths compare directly."""

    name = "plain TCP"

    def __init__(self, job: Job) -> None:
        self._job = job
        hosts = job.layout.host_of_each_rank
        host, port = job.ask(self.name, "listen", hosts=hosts, timeout=job.timeout)[1]["address"]
        job.ask(self.name, "connect", host=host, port=port)

    def measure(self, case: Case, samples: int) -> list[float]:
        nbytes = round(case.nbytes * case.bus_factor(self._job.layout.ranks))
        replies = self._job.ask(self.name, "stream", nbytes=nbytes, samples=samples)
        return list(replies[0]["seconds"])
