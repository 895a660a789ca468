"""Prices plans for a cluster that is described, not run."""

import math
from collections import Counter
from typing import NamedTuple

from kungfu.bench._cases import DTYPES, ELEMENTWISE, POINT_TO_POINT, Case
from kungfu.bench._layout import Layout
from kungfu.bench._options import Options
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report, speed_row
from kungfu.bench._setup import cases_of, layout_of
from kungfu.cluster.hosts import Host
from kungfu.collective import Tuning
from kungfu.collective.cost import predict_seconds

_DEFAULT_STRATEGIES = ("RING", "HALVING_DOUBLING", "BINARY_TREE_STAR")


class Network(NamedTuple):
    """In seconds and in bytes per second."""

    latency: float
    bandwidth: float
    local_latency: float
    local_bandwidth: float

    @classmethod
    def of(cls, options: Options) -> "Network":
        return cls._make(getattr(options, name) for name in cls._fields)

    def describe_links(self) -> str:
        return f"links of {self.bandwidth * 8 / 1e9:g} Gbit/s and {self.latency * 1e6:g} us"


def predict_times(options: Options, report: Report, progress: Progress) -> None:
    report.layout = layout = _imagined_layout(options)
    network = Network.of(options)
    strategies = options.strategy or _DEFAULT_STRATEGIES
    report.settings |= network._asdict()
    report.notes.append(
        f"These are predictions, not measurements: a model's figures for {network.describe_links()}"
        f", and {network.local_bandwidth / 1e9:g} GB/s and {network.local_latency * 1e6:g} us "
        "within a host."
    )
    if "AUTO" in strategies:
        report.notes.append(
            "AUTO is priced as RING or HALVING_DOUBLING, by size. "
            "Its paths for small calls and for shared memory are not modelled."
        )
    for case in progress.track(cases_of(options)):
        for strategy in strategies:
            progress.show(f"pricing {case.collective} {case.label}", strategy)
            seconds = predict(strategy, case, layout, network)
            report.rows.append(
                speed_row(case, strategy, seconds, layout.ranks) | {"predicted": True}
            )


def predict(strategy: str, case: Case, layout: Layout, network: Network) -> float:
    if case.collective in POINT_TO_POINT:
        sharing_a_round_trip = case.operations if case.collective == "p2p_bandwidth" else 2
        return 2 * network.latency / sharing_a_round_trip + case.nbytes / network.bandwidth
    hosts, total = layout.host_of_each_rank, 0.0
    ring_blocks = len(layout.hosts) if case.collective in ELEMENTWISE else layout.ranks
    for elements, calls in Counter(map(math.prod, case.shapes())).items():
        nbytes, plan = elements * DTYPES[case.dtype][0], strategy
        if strategy == "AUTO":
            is_large = nbytes >= ring_blocks * Tuning().ring_block_bytes
            plan = "RING" if is_large else "HALVING_DOUBLING"
        total += calls * predict_seconds(plan, case.collective, hosts, nbytes, **network._asdict())
    return total / case.operations


def _imagined_layout(options: Options) -> Layout:
    if options.hosts:
        return layout_of(options)
    slots = options.ranks_per_host or 1
    return Layout.fill(options.np, [Host(f"host{number}", slots) for number in range(options.np)])
