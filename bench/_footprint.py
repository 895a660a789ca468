"""What a job costs beside the time of its calls: start-up, sockets and memory."""

import contextlib
import time

from kungfu.bench._cases import Case
from kungfu.bench._contenders import Calls, Variant
from kungfu.bench._job import running
from kungfu.bench._layout import Layout
from kungfu.bench._libraries import Library
from kungfu.bench._options import Options
from kungfu.bench._processes import Processes
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report, case_row
from kungfu.bench._rounds import Timings, in_turn
from kungfu.bench._setup import cases_of, layout_of, libraries_of, require_memory, variants_of

# Connections are made on demand, so count after AUTO has run each of its plans.
_SIZES_BEFORE_COUNTING = (4, 256 << 10, 8 << 20)
# The second call may use staging that the first left untouched.
_CALLS_WEIGHED = 2


def measure_startup(options: Options, report: Report, progress: Progress) -> None:
    layout, libraries = layout_of(options), libraries_of(options)
    entrants = [(each, variant) for each in libraries for variant in variants_of(options, each)]
    report.settings["rounds"] = options.rounds
    sockets = {}
    # This comes first, as it also brings every library's files into memory.
    for library, variant in progress.track(entrants):
        name = variant.label(library.name)
        progress.show(f"counting the sockets of {name}")
        with running([library], layout, options.timeout) as (job,):
            report.introduce([job])
            for size in _SIZES_BEFORE_COUNTING:
                Calls(job, variant).measure(Case.of_size("all_reduce", "float32", size, 1), 1)
            sockets[name] = [reply["sockets"] for reply in job.ask("counting", "count_sockets")]

    timings = {name: Timings() for name in sockets}
    for number in progress.track(range(options.rounds)):
        for library, variant in in_turn(entrants, number):
            name = variant.label(library.name)
            progress.show("timing trivial jobs", name)
            seconds = _time_trivial_job(library, variant, layout, options.timeout)
            timings[name].rounds.append([seconds])
    peers = [library.name for library in libraries[1:]]
    for name, own in timings.items():
        rivals = [] if name in peers else peers
        report.rows.append(
            {
                "contender": name,
                "seconds": own.median,
                "round_seconds": own.round_medians,
                "sockets": sockets[name],
                "ratios": {rival: own.median / timings[rival].median for rival in rivals},
            }
        )


def _time_trivial_job(library: Library, variant: Variant, layout: Layout, timeout: float) -> float:
    launch = library.launch(layout, ["-P", "-c", library.trivial_program])
    variables = {"KUNGFU_ALLREDUCE_STRATEGY": variant.strategy} if variant.strategy else {}
    start = time.perf_counter()
    with contextlib.closing(Processes(library.name, launch, variables)) as processes:
        processes.wait(timeout)
        return time.perf_counter() - start


def measure_memory(options: Options, report: Report, progress: Progress) -> None:
    layout, libraries = layout_of(options), libraries_of(options)
    entrants = [(each, variant) for each in libraries for variant in variants_of(options, each)]
    if "shared" in options.arrays:
        report.notes.append("With shared arrays, the pages read of other ranks' arrays count too.")
    require_memory(cases_of(options), layout, 1)
    work = [(case, *entrant) for case in cases_of(options) for entrant in entrants]
    for case, library, variant in progress.track(work):
        name = variant.label(library.name)
        progress.show(f"weighing {case.collective} {case.label} by {name}")
        # A new job each time, as a library may keep what it once allocated.
        with running([library], layout, options.timeout) as (job,):
            report.introduce([job])
            replies = Calls(job, variant).ask("weigh", case, _CALLS_WEIGHED)
        report.rows.append(
            case_row(case, name)
            | {
                "calling_bytes": max(reply["calling"] for reply in replies),
                "joining_and_calling_bytes": max(r["joining"] + r["calling"] for r in replies),
            }
        )
