"""One run of `kungfu-bench`: what every mode starts from, and the steps that modes share."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import psutil

from kungfu.bench._control import ControlMessage
from kungfu.bench.errors import BenchUsageError, require_package
from kungfu.bench.launching import (
    KUNGFU,
    KUNGFU_BY_LINKS,
    TORCH_NCCL,
    Awaited,
    BenchJob,
    Gloo,
    Library,
    Mpi,
    limited_hosts,
)
from kungfu.bench.reporting import ProgressBar, Report
from kungfu.bench.timing import Contender, Timings, rotated
from kungfu.bench.units import spell_size
from kungfu.bench.workload import ELEMENTWISE, REDUCING, Case, Variant
from kungfu.collective import Tuning
from kungfu.native.formatting import count_text

_MOST_SAMPLES = 100_000


@dataclass
class BenchRun(Report):
    """Times cases on running jobs, and is the report to which modes add their rows."""

    progress: ProgressBar = field(default_factory=ProgressBar)
    _jobs: dict[str, BenchJob] = field(default_factory=dict)  # the latest of each library

    @cached_property
    def tuning(self) -> Tuning:
        """That of -tuning, or the default."""
        return Tuning.load(path) if (path := self.options.launch.tuning) else Tuning()

    def own_libraries(self) -> list[Library]:
        by_links = [KUNGFU_BY_LINKS[word] for word in self.options.links]
        if "encrypted" in self.options.links and len(self.layout.hosts) < 2:
            raise BenchUsageError(
                "--links encrypted needs ranks on two hosts, since nothing within one is "
                "encrypted. Use -H 127.0.0.1,127.0.0.2"
            )
        return [self._on_device(each) for each in by_links or map(self._library, self.options.api)]

    def own_contenders(self) -> list[Contender]:
        choices = self.options.strategy or [None], self.options.arrays, self.options.calls
        contenders = []
        for library, *choice in itertools.product(self.own_libraries(), *choices):
            words = [word for word in choice if word and word not in ("plain", "blocking")]
            name, variant = " ".join([library.name, *words]), Variant(*choice)
            if "none" in self.options.compression:
                contenders.append(Contender(name, library, variant))
            if "int8" in self.options.compression:
                hosts = list(self.layout.hosts.values())
                variant = variant._replace(compression="int8", ranks_per_host=hosts)
                contenders.append(Contender(f"{name} int8", library, variant))
        return contenders

    def compared_contenders(self) -> list[Contender]:
        """A contender for each library that --compare names."""
        peers: list[Contender] = []
        for peer in self.options.compare:
            library = self._on_device(self._library(peer))
            if same_named := sum(other.name.startswith(library.name) for other in peers):
                library.name += f" #{same_named + 1}"
            peers.append(Contender(library.name, library))
        return peers

    def _on_device(self, library: Library) -> Library:
        return library.on_gpus() if self.options.device == "cuda" else library

    def _library(self, word: str) -> Library:
        """The library that a word of --api or --compare names."""
        match word.partition("="):
            case "kf", _, _:
                return KUNGFU
            case "torch", _, _:
                require_package("--api torch", "torch")
                return Library("kungfu torch", "backend")
            case "gloo", _, _:
                return Gloo()
            case "nccl", _, _:
                return TORCH_NCCL
            case "mpi", _, folder:
                return Mpi(folder or None)
        return Awaited(word, self.layout)

    def cases(self) -> list[Case]:
        cases, options = [], self.options
        for name, op in itertools.product(options.collective, options.op):
            own = [Case.of_size(name, options.dtype, size, options.np) for size in options.sizes]
            own += [Case.of_model(name, options.dtype, options.model)] if options.model else []
            cases += [case._replace(op=op) for case in own] if name in REDUCING else own
        return list(dict.fromkeys(cases))

    def require_memory_for_cases(self, sets_of_buffers: int) -> None:
        for case in self.cases():
            arrays = case.repeats * (1 if case.collective in ELEMENTWISE else 2) * sets_of_buffers
            self.require_memory(f"{case.collective} of {case.label}", case.nbytes * arrays)

    def require_memory(self, what: str, bytes_per_rank: int, flags: str = "--sizes") -> None:
        """Refuses what cannot fit here, before the kernel would kill something for it."""
        needed, available = bytes_per_rank * self.layout.ranks, psutil.virtual_memory().available
        if self.layout.remote_facing_address is None and needed > available:
            raise BenchUsageError(
                f"{what} needs up to {spell_size(needed)} of memory for all ranks and contenders, "
                f"but {spell_size(available)} is free. Lower {flags}"
            )

    @contextlib.contextmanager
    def limited_links(self) -> Iterator[None]:
        """Lays out the hosts of --limited-links, and reports their round trip."""
        options = self.options
        links = options.limited_links, options.round_trip
        with limited_hosts(options.np, *links, options.passed_on) as self.layout:
            if measured := self.layout.round_trip:
                options.latency, self.settings["round_trip_seconds"] = measured / 2, measured
                self.notes.append(
                    f"A round trip was set to {options.round_trip * 1e3:g} ms, "
                    f"and measured as {measured * 1e3:.1f} ms."
                )
            yield

    @contextlib.contextmanager
    def jobs(self, *libraries: Library) -> Iterator[list[BenchJob]]:
        """Keeps a job of each library running, and names the libraries in the report."""
        self.progress.show(f"starting {', '.join(library.name for library in libraries)}")
        with BenchJob.running(libraries, self.layout, self.options.timeout) as jobs:
            for library, job in zip(libraries, jobs, strict=True):
                if library.name not in self._jobs and (caveat := library.caveat(self.layout)):
                    self.notes.append(f"{library.name} uses {caveat}.")
                self._jobs[library.name], self.libraries[library.name] = job, job.version
            self._describe_machines(jobs[0].greetings)
            yield jobs

    def _describe_machines(self, greetings: list[ControlMessage]) -> None:
        methods = {each["processor"]: each["methods"] for each in greetings}
        self.processors = {
            name: text or self.processors.get(name, "") for name, text in methods.items()
        }
        # Ranks with one clock are on one machine, whatever their hosts are called.
        for clock, ranks in Counter(each["clock"] for each in greetings).items():
            cpus = {cpu for each in greetings if each["clock"] == clock for cpu in each["cpus"]}
            if ranks > len(cpus) and not self.settings.get("is_oversubscribed"):
                self.settings["is_oversubscribed"] = True
                self.notes.append(
                    f"Ranks outnumber cores: {ranks} share {count_text(len(cpus), 'CPU')}. "
                    "The times include waiting for one."
                )

    def job_of(self, contender: Contender) -> BenchJob:
        return self._jobs[contender.library.name]

    def time(self, case: Case, contenders: Sequence[Contender]) -> dict[str, Timings]:
        """Times them in turn, round after round, so that noise affects them all alike."""
        rounds, budget = self.options.rounds, self.options.budget
        self.settings |= {"rounds": rounds, "budget_seconds": budget}
        timings = {contender.name: Timings() for contender in contenders}
        sample_cost = {}  # with refills and checks, which the budget includes

        def take_turn(contender: Contender, samples: int, step: str) -> list[float]:
            self.progress.show(f"{case.collective} {case.label}", f"{step} {contender.name}")
            start = time.perf_counter()
            seconds = contender.measure(self.job_of(contender), case, samples)
            sample_cost[contender.name] = (time.perf_counter() - start) / samples
            return seconds

        for contender in contenders:
            take_turn(contender, 1, "warming up")  # allocates, connects and plans
            take_turn(contender, 1, "warming up")
            if sample_cost[contender.name] * 32 < budget:
                take_turn(contender, 16, "warming up")  # the cost of one was mostly the command's
        for number in range(rounds):
            for contender in rotated(contenders, number):
                samples = max(1, min(_MOST_SAMPLES, int(budget / sample_cost[contender.name])))
                # The first finds the caches as the previous contender left them.
                _, *seconds = take_turn(contender, 1 + samples, f"round {number + 1},")
                timings[contender.name].append(seconds)
        return timings
