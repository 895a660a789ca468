"""The main mode, also on limited links: times every contender on every case."""

from collections.abc import Sequence

from kungfu.bench.launching import limited_hosts
from kungfu.bench.modes._predict import NetworkSpeeds, predict
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import ResultRow, speed_row
from kungfu.bench.timing import Contender, JobContender, PlainTcpContender, Variant
from kungfu.bench.workload import Case


def measure_on_limited_links(run: BenchRun) -> None:
    speeds = NetworkSpeeds.of(run.options)._replace(bandwidth=run.options.limited_links)
    run.report.settings |= speeds._asdict()
    run.report.notes.append(f"Predictions are a model's figures for {speeds.describe_links()}.")
    with limited_hosts(run.options.np, speeds.bandwidth) as run.report.layout:
        measure_collectives(run, speeds)


def measure_collectives(run: BenchRun, limits: NetworkSpeeds | None = None) -> None:
    libraries = run.libraries()
    run.require_memory_for_cases(len(run.options.arrays) + len(run.options.compare))
    with run.jobs(*libraries) as (own_job, *other_jobs):
        ours = [JobContender(own_job, variant) for variant in run.variants(libraries[0])]
        peers: list[Contender] = [JobContender(job, Variant()) for job in other_jobs]
        if limits:
            peers.append(PlainTcpContender(own_job))
        for case in run.progress.track(run.cases()):
            rows = time_case(run, case, ours, peers)
            if limits:
                for contender, row in zip(ours, rows, strict=False):
                    strategy = contender.variant.strategy or "AUTO"
                    row["predicted_seconds"] = predict(strategy, case, run.layout, limits)
                    row["share_of_plain_tcp"] = rows[-1]["seconds"] / row["seconds"]


def time_case(
    run: BenchRun, case: Case, ours: Sequence[Contender], peers: Sequence[Contender]
) -> list[ResultRow]:
    """Adds a row for each contender. Ours are compared with the peers, and with the first of us."""
    timings, rows = run.time(case, [*ours, *peers]), []
    for contender in [*ours, *peers]:
        own = timings[contender.name]
        baselines = [] if contender in peers else [*peers, *ours[: contender is not ours[0]]]
        ratios = {each.name: own.median / timings[each.name].median for each in baselines}
        row = speed_row(case, contender.name, own.median, run.layout.ranks) | own.columns()
        rows.append(row | {"operations_per_sample": case.operations, "ratios": ratios})
    run.report.rows += rows
    return rows
