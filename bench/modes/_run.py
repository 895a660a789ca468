"""One run of `kungfu-bench`: what every mode starts from, and the steps that modes share."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.launching import BenchJob, Gloo, HostLayout, KungFu, Library, Mpi, start_jobs
from kungfu.bench.options import Options
from kungfu.bench.reporting import ProgressBar, Report
from kungfu.bench.timing import Contender, Timings, Variant, time_in_rounds
from kungfu.bench.units import spell_size
from kungfu.bench.workload import ELEMENTWISE, Case


@dataclass
class BenchRun:
    options: Options
    report: Report
    progress: ProgressBar

    @property
    def layout(self) -> HostLayout:
        """That of -np and -H, unless the mode has put hosts of its own in the report."""
        return self.report.layout

    def libraries(self) -> list[Library]:
        """KungFu, then those of --compare."""
        libraries: list[Library] = [KungFu()]
        for peer in self.options.compare:
            library = Gloo() if peer == "gloo" else Mpi(peer.partition("=")[2] or None)
            if same_named := sum(other.name.startswith(library.name) for other in libraries):
                library.name += f" #{same_named + 1}"
            libraries.append(library)
        return libraries

    def variants(self, library: Library) -> list[Variant]:
        if not isinstance(library, KungFu):
            return [Variant()]
        choices = self.options.strategy or [None], self.options.arrays, self.options.calls
        return list(itertools.starmap(Variant, itertools.product(*choices)))

    def cases(self) -> list[Case]:
        cases, options = [], self.options
        for name in options.collective:
            cases += [Case.of_size(name, options.dtype, size, options.np) for size in options.sizes]
            if options.model:
                cases.append(Case.of_model(name, options.dtype, options.model))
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
    def jobs(self, *libraries: Library) -> Iterator[list[BenchJob]]:
        """Keeps a job of each library running, and names the libraries in the report."""
        self.progress.show(f"starting {', '.join(library.name for library in libraries)}")
        with start_jobs(libraries, self.layout, self.options.timeout) as jobs:
            self.report.add_libraries(jobs)
            yield jobs

    def time(self, case: Case, contenders: Sequence[Contender]) -> dict[str, Timings]:
        rounds, budget = self.options.rounds, self.options.budget
        self.report.settings |= {"rounds": rounds, "budget_seconds": budget}
        return time_in_rounds(case, contenders, rounds, budget, self.progress)
