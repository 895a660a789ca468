"""`--predict`: prices plans for a cluster that is described, not run."""

import math
from collections import Counter
from typing import Any

from kungfu.bench.modes._run import BenchRun
from kungfu.bench.workload import DTYPES, POINT_TO_POINT, Case
from kungfu.collective import Tuning
from kungfu.collective.cost import predict_seconds
from kungfu.collective.strategies import Collective

_DEFAULT_STRATEGIES = ("RING", "HALVING_DOUBLING", "BINARY_TREE_STAR")


def _network(run: BenchRun) -> dict[str, Any]:
    """The links' latencies in seconds, and their bandwidths in bytes per second."""
    names = "latency", "bandwidth", "local_latency", "local_bandwidth"
    return {name: getattr(run.options, name) for name in names}


def record_network(run: BenchRun) -> str:
    """Puts the speeds in the run's settings, and describes the links between hosts."""
    run.settings |= _network(run)
    gigabits, microseconds = run.options.bandwidth * 8 / 1e9, run.options.latency * 1e6
    return f"links of {gigabits:g} Gbit/s and {microseconds:g} us"


def predict_times(run: BenchRun) -> None:
    strategies = run.options.strategy or _DEFAULT_STRATEGIES
    run.notes.append(
        f"These are predictions, not measurements: a model's figures for {record_network(run)}, "
        f"and {run.options.local_bandwidth / 1e9:g} GB/s and "
        f"{run.options.local_latency * 1e6:g} us within a host."
    )
    if "AUTO" in strategies:
        run.notes.append(
            "AUTO is priced as RING or HALVING_DOUBLING, by size. "
            "Its paths for small calls and for shared memory are not modelled."
        )
    for case in run.progress.track(run.cases()):
        for strategy in strategies:
            run.progress.show(f"pricing {case.collective} {case.label}", strategy)
            row = {"seconds": predict(run, strategy, case), "predicted": True}
            run.add_speeds(case, strategy, row)


def predict(run: BenchRun, strategy: str, case: Case) -> float:
    if case.collective in POINT_TO_POINT:
        sharing_a_round_trip = case.operations if case.collective == "p2p_bandwidth" else 2
        waiting = 2 * run.options.latency / sharing_a_round_trip
        return float(waiting + case.nbytes / run.options.bandwidth)
    hosts, total = list(run.layout.hosts.elements()), 0.0
    collective = Collective(case.collective)
    for elements, calls in Counter(map(math.prod, case.shapes())).items():
        nbytes, plan = elements * DTYPES[case.dtype][0], strategy
        if strategy == "AUTO":
            is_large = Tuning().takes_ring(collective, nbytes, len(run.layout.hosts), len(hosts))
            plan = "RING" if is_large else "HALVING_DOUBLING"
        total += calls * predict_seconds(plan, collective, hosts, nbytes, **_network(run))
    return total / case.operations
