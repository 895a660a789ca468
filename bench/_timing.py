"""The main mode: times every contender on every case."""

from collections.abc import Sequence

from kungfu.bench._cases import Case
from kungfu.bench._contenders import Calls, Contender, PlainTcp, Variant
from kungfu.bench._job import running
from kungfu.bench._layout import Layout
from kungfu.bench._libraries import Library
from kungfu.bench._namespaces import limited_hosts
from kungfu.bench._options import Options
from kungfu.bench._predict import Network, predict
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report, Row, speed_row
from kungfu.bench._rounds import race
from kungfu.bench._setup import cases_of, layout_of, libraries_of, require_memory, variants_of


def measure_times(options: Options, report: Report, progress: Progress) -> None:
    _compare(options, libraries_of(options), layout_of(options), report, progress)


def measure_on_limited_links(options: Options, report: Report, progress: Progress) -> None:
    libraries = libraries_of(options)
    network = Network.of(options)._replace(bandwidth=options.limited_links)
    report.settings |= network._asdict()
    report.notes.append(f"Predictions are a model's figures for {network.describe_links()}.")
    with limited_hosts(options.np, options.limited_links) as layout:
        _compare(options, libraries, layout, report, progress, network)


def _compare(
    options: Options,
    libraries: list[Library],
    layout: Layout,
    report: Report,
    progress: Progress,
    limited_network: Network | None = None,
) -> None:
    cases = cases_of(options)
    require_memory(cases, layout, len(options.arrays) + len(options.compare))
    progress.show(f"starting {', '.join(library.name for library in libraries)}")
    with running(libraries, layout, options.timeout) as jobs:
        report.introduce(jobs)
        ours = [Calls(jobs[0], variant) for variant in variants_of(options, libraries[0])]
        peers: list[Contender] = [Calls(job, Variant()) for job in jobs[1:]]
        if limited_network:
            peers.append(PlainTcp(jobs[0]))
        for case in progress.track(cases):
            rows = time_case(case, ours, peers, options, report, progress)
            if limited_network:
                for contender, row in zip(ours, rows, strict=False):
                    strategy = contender.variant.strategy or "AUTO"
                    row["predicted_seconds"] = predict(strategy, case, layout, limited_network)
                    row["share_of_plain_tcp"] = rows[-1]["seconds"] / row["seconds"]


def time_case(
    case: Case,
    ours: Sequence[Contender],
    peers: Sequence[Contender],
    options: Options,
    report: Report,
    progress: Progress,
) -> list[Row]:
    """Adds a row for each contender. Ours are compared with the peers, and with the first of us."""
    report.settings |= {"rounds": options.rounds, "budget_seconds": options.budget}
    timings = race(case, [*ours, *peers], options.rounds, options.budget, progress)
    rows = []
    for contender in [*ours, *peers]:
        own = timings[contender.name]
        rivals = [] if contender in peers else [*peers, *ours[: contender is not ours[0]]]
        rows.append(
            speed_row(case, contender.name, own.median, options.np)
            | {
                "p99_seconds": own.p99,
                "round_seconds": own.round_medians,
                "samples": own.count,
                "operations_per_sample": case.operations,
                "ratios": {rival.name: own.median / timings[rival.name].median for rival in rivals},
            }
        )
    report.rows += rows
    return rows
