"""`--startup` and `--memory`: what a job costs beside the time of its calls."""

from kungfu.bench.launching import KungFu, Library, run_to_end
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import case_row
from kungfu.bench.timing import JobContender, Timings, Variant, rotated
from kungfu.bench.workload import Case

# Connections are made on demand, so count after AUTO has run each of its plans.
_SIZES_BEFORE_COUNTING = (4, 256 << 10, 8 << 20)
# The second call may use staging that the first left untouched.
_CALLS_FOR_MEMORY = 2


def _contenders(run: BenchRun) -> list[tuple[str, Library, Variant]]:
    pairs = [(each, variant) for each in run.libraries() for variant in run.variants(each)]
    return [(variant.label(library.name), library, variant) for library, variant in pairs]


def measure_startup(run: BenchRun) -> None:
    contenders = _contenders(run)
    run.report.settings["rounds"] = run.options.rounds
    sockets = {}
    # This comes first, as it also brings every library's files into memory.
    for name, library, variant in run.progress.track(contenders):
        run.progress.show(f"counting the sockets of {name}")
        with run.jobs(library) as (job,):
            for size in _SIZES_BEFORE_COUNTING:
                case = Case.of_size("all_reduce", "float32", size, 1)
                JobContender(job, variant).measure(case, 1)
            sockets[name] = [reply["sockets"] for reply in job.ask("counting", "count_sockets")]

    timings = {name: Timings() for name in sockets}
    for number in run.progress.track(range(run.options.rounds)):
        for name, library, variant in rotated(contenders, number):
            run.progress.show("timing trivial jobs", name)
            launch = library.launch(run.layout, ["-P", "-c", library.trivial_program])
            variables = {"KUNGFU_ALLREDUCE_STRATEGY": variant.strategy} if variant.strategy else {}
            seconds = run_to_end(library.name, launch, variables, run.options.timeout)
            timings[name].rounds.append([seconds])
    peers = [name for name, library, _ in contenders if not isinstance(library, KungFu)]
    for name, own in timings.items():
        baselines = [] if name in peers else peers
        run.report.rows.append(
            {
                "contender": name,
                "seconds": own.median,
                "round_seconds": own.round_medians,
                "sockets": sockets[name],
                "ratios": {each: own.median / timings[each].median for each in baselines},
            }
        )


def measure_memory(run: BenchRun) -> None:
    contenders = _contenders(run)
    if "shared" in run.options.arrays:
        run.report.notes.append(
            "With shared arrays, the pages read of other ranks' arrays count too."
        )
    run.require_memory_for_cases(1)
    work = [(case, *each) for case in run.cases() for each in contenders]
    for case, name, library, variant in run.progress.track(work):
        run.progress.show(f"measuring the memory of {case.collective} {case.label} by {name}")
        # A new job each time, as a library may keep what it once allocated.
        with run.jobs(library) as (job,):
            replies = JobContender(job, variant).ask("measure_memory", case, _CALLS_FOR_MEMORY)
        run.report.rows.append(
            case_row(case, name)
            | {
                "calling_bytes": max(reply["calling"] for reply in replies),
                "joining_and_calling_bytes": max(r["joining"] + r["calling"] for r in replies),
            }
        )
