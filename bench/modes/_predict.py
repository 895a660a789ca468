"""`--predict`: prices plans for a cluster that is described, not run."""

import math
from collections import Counter
from typing import NamedTuple

from kungfu.bench.launching import HostLayout
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.options import Options
from kungfu.bench.reporting import speed_row
from kungfu.bench.workload import DTYPES, POINT_TO_POINT, Case
from kungfu.collective import Tuning
from kungfu.collective.cost import predict_seconds
from kungfu.collective.strategies import Collective

_DEFAULT_STRATEGIES = ("RING", "HALVING_DOUBLING", "BINARY_TREE_STAR")


class NetworkSpeeds(NamedTuple):
    """In seconds and in bytes per second."""

    latency: float
    bandwidth: float
    local_latency: float
    local_bandwidth: float

    @classmethod
    def of(cls, options: Options) -> "NetworkSpeeds":
        return cls._make(getattr(options, name) for name in cls._fields)

    def describe_links(self) -> str:
        return f"links of {self.bandwidth * 8 / 1e9:g} Gbit/s and {self.latency * 1e6:g} us"


def predict_times(run: BenchRun) -> None:
    network = NetworkSpeeds.of(run.options)
    strategies = run.options.strategy or _DEFAULT_STRATEGIES
    run.report.settings |= network._asdict()
    run.report.notes.append(
        f"These are predictions, not measurements: a model's figures for {network.describe_links()}"
        f", and {network.local_bandwidth / 1e9:g} GB/s and {network.local_latency * 1e6:g} us "
        "within a host."
    )
    if "AUTO" in strategies:
        run.report.notes.append(
            "AUTO is priced as RING or HALVING_DOUBLING, by size. "
            "Its paths for small calls and for shared memory are not modelled."
        )
    for case in run.progress.track(run.cases()):
        for strategy in strategies:
            run.progress.show(f"pricing {case.collective} {case.label}", strategy)
            seconds = predict(strategy, case, run.layout, network)
            row = speed_row(case, strategy, seconds, run.layout.ranks)
            run.report.rows.append(row | {"predicted": True})


def predict(strategy: str, case: Case, layout: HostLayout, network: NetworkSpeeds) -> float:
    if case.collective in POINT_TO_POINT:
        sharing_a_round_trip = case.operations if case.collective == "p2p_bandwidth" else 2
        return 2 * network.latency / sharing_a_round_trip + case.nbytes / network.bandwidth
    hosts, total = layout.host_of_each_rank, 0.0
    collective = Collective(case.collective)
    for elements, calls in Counter(map(math.prod, case.shapes())).items():
        nbytes, plan = elements * DTYPES[case.dtype][0], strategy
        if strategy == "AUTO":
            is_large = Tuning().takes_ring(collective, nbytes, len(layout.hosts), layout.ranks)
            plan = "RING" if is_large else "HALVING_DOUBLING"
        total += calls * predict_seconds(plan, collective, hosts, nbytes, **network._asdict())
    return total / case.operations
