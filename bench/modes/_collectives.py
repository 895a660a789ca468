"""The main mode, also on limited links: times every contender on every case."""

from dataclasses import replace

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.launching import KUNGFU, Library
from kungfu.bench.modes._gpus import find_path, require_gpu, survey_gpus
from kungfu.bench.modes._predict import predict, record_network
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import PLAIN_TCP, strategies_by_size
from kungfu.bench.timing import Contender
from kungfu.bench.workload import POINT_TO_POINT, Case, Variant


def measure_on_limited_links(run: BenchRun) -> None:
    with run.limited_links():
        run.notes.append(f"Predictions are a model's figures for {record_network(run)}.")
        _, receiver, *_ = run.layout.hosts
        stream = Library(PLAIN_TCP, f"tcp {receiver}", port=22000)
        measure_collectives(run, Contender(PLAIN_TCP, stream))


def measure_collectives(run: BenchRun, *further_peers: Contender) -> None:
    if "int8" in run.options.compression and len(run.layout.hosts) < 2:
        raise BenchUsageError(
            "--compression int8 needs ranks on two hosts, since nothing within one is compressed. "
            "Use --limited-links 1gbit, or -H 127.0.0.1,127.0.0.2"
        )
    if on_gpus := run.options.device == "cuda":
        require_gpu(run.layout)
    ours, peers = run.own_libraries(), [*run.compared_contenders(), *further_peers]
    run.require_memory_for_cases(len(ours) * len(run.options.arrays) + len(run.options.compare))
    with run.jobs(*ours, *(peer.library for peer in peers)) as jobs:
        if on_gpus:
            peers = survey_gpus(run, jobs[0], peers)
        for case in run.progress.track(run.cases()):
            time_case(run, case, run.own_contenders(), peers)
    if run.options.tune:
        ranges = [each for each in run.verdict() if each.collective not in POINT_TO_POINT]
        replace(run.tuning, strategies=strategies_by_size(ranges)).save(run.options.tune)


def time_case(
    run: BenchRun, case: Case, ours: list[Contender], peers: list[Contender]
) -> list[float]:
    """Adds each contender's row, and returns the medians."""
    is_in_memory = len(run.layout.hosts) == 1 and run.options.device == "cpu"
    has_limit = is_in_memory and case.collective == "all_reduce" and ours[0].library is KUNGFU
    limits = [Contender("limit", KUNGFU, Variant(arrays=ours[0].variant.arrays, calls="limit"))]
    timings = run.time(case, ours + peers + limits * has_limit)
    limit = timings.pop("limit", None)
    for contender in ours + peers:
        own = timings[contender.name]
        # Ours are compared with the peers, and with the first of us.
        baselines = [] if contender in peers else peers + ours[: contender is not ours[0]]
        ratios = {each.name: own.median / timings[each.name].median for each in baselines}
        row = own.columns() | {"operations_per_sample": case.operations, "ratios": ratios}
        if contender.variant.strategy:
            row["strategy"] = contender.variant.strategy
        if limit:
            row |= {"limit_seconds": limit.median, "round_limit_seconds": limit.round_medians}
        if case.collective in POINT_TO_POINT[1:]:
            row["messages_per_second"] = 1 / own.median
        if run.options.device == "cuda" and contender in ours:
            row["path"] = find_path(run, contender, case)
        if PLAIN_TCP in ratios:
            row["predicted_seconds"] = predict(run, contender.variant, case)
            if run.layout.round_trip:
                row["round_trips"] = own.median / run.layout.round_trip
            row["share_of_plain_tcp"] = timings[PLAIN_TCP].median / own.median
        run.add_speeds(case, contender.name, row)
    return [each.median for each in timings.values()]
