"""`--weights`: how long a version takes to reach its subscribers, and what the publisher pays."""

import contextlib
import itertools
import statistics

from kungfu.bench.launching import BenchJob, Library
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import ResultRow
from kungfu.bench.timing import rotated
from kungfu.bench.workload import Case
from kungfu.native.formatting import count_text

# The share of its values in which each version of a turn differs from the one before.
_CHANGED = (1.0, 0.01)
# Two arrays and a temporary one, and the versions that a publisher or a subscriber keeps.
_COPIES_OF_WEIGHTS = 7


def measure_weights(run: BenchRun) -> None:
    options = run.options
    run.require_memory("--weights", max(options.sizes) * _COPIES_OF_WEIGHTS)
    run.settings |= {"rounds": options.rounds, "link_bytes_per_second": options.limited_links}
    counts = sorted({1, options.np - 1})
    with contextlib.ExitStack() as stack:
        if options.limited_links:
            stack.enter_context(run.limited_links())
            run.notes.append(f"Each link carries {options.limited_links * 8e-6:g} Mbit/s.")
        else:
            run.notes.append("The bytes sent are counted only with --limited-links.")
        worker = " ".join(["weights", str(options.timeout), *run.layout.hosts.elements()])
        (job,) = stack.enter_context(run.jobs(Library("kungfu", worker)))
        for count in counts:
            address = job.ask("starting a publisher", "listen", subscribers=count)[0]["address"]
            job.ask("subscribing", "subscribe", subscribers=count, address=address)
        for size in run.progress.track(options.sizes):
            _measure_case(run, job, Case.of_size("weights", options.dtype, size, 1), counts)


def _measure_case(run: BenchRun, job: BenchJob, case: Case, counts: list[int]) -> None:
    job.ask(f"allocating {case.label}", "allocate", dtype=case.dtype, elements=case.elements)
    names = {count: count_text(count, "subscriber") for count in counts}
    samples: dict[tuple[float, int], list[ResultRow]] = {
        key: [] for key in itertools.product(_CHANGED, counts)
    }
    for number in range(1 + run.options.rounds):
        for count, changed in itertools.product(rotated(counts, number), _CHANGED):
            step = f"round {number}," if number else "warming up"
            run.progress.show(f"weights {case.label}", f"{step} {names[count]}")
            sample = _take_sample(job, case, count, changed)
            if number:
                samples[changed, count].append(sample)
    for (changed, count), own in samples.items():
        row = {key: statistics.median(each[key] for each in own) for key in own[0]}
        alone = statistics.median(each["seconds"] for each in samples[changed, 1])
        row["ratios"] = {names[1]: row["seconds"] / alone} if count > 1 else {}
        row["publish_over_copy"] = row["publish_seconds"] / row["copy_seconds"]
        row["round_seconds"] = [each["seconds"] for each in own]
        run.add_row(case, names[count], {"subscribers": count, "changed": changed} | row)


def _take_sample(job: BenchJob, case: Case, subscribers: int, changed: float) -> ResultRow:
    what = f"publishing {case.label} to {count_text(subscribers, 'subscriber')}"
    # Only in a namespace of its own does an interface carry nothing but the publisher's bytes.
    interface = job.layout.interface

    def sent() -> int:
        return job.ask(what, "count_sent", interface=interface)[0]["bytes"] if interface else 0

    job.ask(what, "prepare", subscribers=subscribers, changed=changed)
    before = sent()
    publisher, *others = job.ask(what, "transfer")[: 1 + subscribers]
    job.ask(what, "check")
    nanoseconds = max(
        each["end"] - (publisher if job.has_one_clock else each)["start"] for each in others
    )
    return {
        "seconds": nanoseconds / 1e9,
        "publish_seconds": (publisher["end"] - publisher["start"]) / 1e9,
        "copy_seconds": job.ask(what, "time_copy")[0]["seconds"],
    } | ({"sent_share": (sent() - before) / case.nbytes} if interface else {})
