"""`--predict`: prices calls for a cluster that is described, not run."""

import math
from collections import Counter

from kungfu.bench.modes._run import BenchRun
from kungfu.bench.workload import POINT_TO_POINT, Case, Variant
from kungfu.collective import Collective
from kungfu.collective.cost import Network, predict_call
from kungfu.collective.operations import Signature
from kungfu.transport.arrays import resolve_dtype


def _network(run: BenchRun) -> Network:
    return Network(*(getattr(run.options, name) for name in Network._fields))


def record_network(run: BenchRun) -> str:
    """Puts the speeds in the run's settings, and describes the links between hosts."""
    run.settings |= _network(run)._asdict()
    gigabits, microseconds = run.options.bandwidth * 8 / 1e9, run.options.latency * 1e6
    return f"links of {gigabits:g} Gbit/s and {microseconds:g} us"


def predict_times(run: BenchRun) -> None:
    run.notes.append(
        f"These are predictions, not measurements: a model's figures for {record_network(run)}, "
        f"{run.options.overhead * 1e6:g} us for each remote peer, "
        f"and {run.options.local_bandwidth / 1e9:g} GB/s and "
        f"{run.options.local_latency * 1e6:g} us within a host."
    )
    for case in run.progress.track(run.cases()):
        for name, _, variant in run.own_contenders():
            run.progress.show(f"pricing {case.collective} {case.label}", name)
            row = {"seconds": predict(run, variant, case), "strategy": variant.strategy}
            run.add_speeds(case, name.removeprefix("kungfu "), row | {"predicted": True})


def predict(run: BenchRun, variant: Variant, case: Case) -> float:
    if case.collective in POINT_TO_POINT:
        sharing_a_round_trip = case.operations if case.collective == "p2p_bandwidth" else 2
        waiting = 2 * run.options.latency / sharing_a_round_trip
        return float(waiting + case.nbytes / run.options.bandwidth)
    hosts, total = list(run.layout.hosts.elements()), 0.0
    collective, dtype = Collective(case.collective), resolve_dtype(case.dtype)
    strategy = variant.strategy or "AUTO"
    op, network = case.op if collective.is_reducing else None, _network(run)
    blocks = len(hosts) if collective in (Collective.ALL_GATHER, Collective.GATHER) else 1
    for elements, calls in Counter(map(math.prod, case.shapes())).items():
        signature = Signature("", collective, dtype, (elements // blocks,), op, root=0)
        signature = signature._replace(compression=variant.compression)
        total += calls * predict_call(signature, hosts, network, strategy, run.tuning)
    return total / case.operations
