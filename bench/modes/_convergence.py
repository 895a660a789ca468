"""`--convergence`: the time and bytes that each optimizer needs to train a language model."""

import itertools
import statistics
from typing import Any

from kungfu.bench.errors import require_package
from kungfu.bench.launching import BenchJob, Library
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import ResultRow
from kungfu.bench.workload import Case

_DILOCO = {"period": 30, "outer_rate": 0.7, "outer_momentum": 0.6}
# Each contender's name, wrapper and options. The others are compared with the first.
_CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "synchronous SGD": ("Distributed", {}),
    "gradient push, overlap 1": ("StochasticGradientPush", {"overlap": 1}),
    "local SGD, period 8": ("LocalSGD", {"period": 8}),
    f"local SGD, period {_DILOCO['period']}": ("LocalSGD", {"period": _DILOCO["period"]}),
    "DiLoCo, int8": ("DiLoCo", _DILOCO | {"compression": "int8"}),
}
_TARGET = 1.03  # of synchronous SGD's last loss
_STEPS_PER_EVALUATION = 100
_BYTES_PER_RANK = 512 << 20


def measure_convergence(run: BenchRun) -> None:
    options = run.options
    require_package("--convergence", "torch")
    run.require_memory("--convergence", _BYTES_PER_RANK, "-np")
    run.settings |= {"steps": options.steps, "link_bytes_per_second": options.limited_links}
    with run.limited_links():
        with run.jobs(Library("kungfu", "convergence")) as (job,):
            for name in run.progress.track(list(_CONTENDERS)):
                wrapper, chosen = _CONTENDERS[name]
                arguments = {"wrapper": wrapper, "options": chosen, "steps": options.steps}
                run.settings |= job.ask(f"building {name}", "build", **arguments)[0]
                curve = _train(run, job, name)
                row = compare_curves(curve, run.rows[0]["curve"] if run.rows else curve)
                case = Case("training", "float32", run.settings["parameters"], "transformer")
                run.add_row(case, name, {"options": chosen} | row)
    run.notes.append(
        f"The model has {case.elements:,} parameters, and sees {run.settings['tokens']:,} "
        f"characters in {options.steps:,} steps. Each link carries "
        f"{options.limited_links * 8e-6:g} Mbit/s. The target is {_TARGET:g} times synchronous "
        f"SGD's loss: {row['target_loss']:.3f}."
    )


def _train(run: BenchRun, job: BenchJob, name: str) -> list[ResultRow]:
    """The held-out loss at intervals, with the totals of training alone until then."""
    steps, interface = run.options.steps, job.layout.interface
    curve, seconds, sent = [], 0.0, 0.0
    for first, last in itertools.pairwise([*range(0, steps, _STEPS_PER_EVALUATION), steps]):
        run.progress.show(name, f"step {first}")
        turn = job.ask(f"training with {name}", "train", steps=last - first, interface=interface)
        seconds += max(reply["seconds"] for reply in turn)
        sent += statistics.mean(reply["bytes"] for reply in turn)
        loss = statistics.fmean(reply["loss"] for reply in job.ask(f"testing {name}", "evaluate"))
        curve.append({"step": last, "seconds": seconds, "sent_bytes": sent, "loss": loss})
    return curve


def compare_curves(curve: list[ResultRow], baseline: list[ResultRow]) -> ResultRow:
    """A contender's totals, and when it was first seen at the target, beside the baseline's."""
    last, target = curve[-1], _TARGET * baseline[-1]["loss"]
    reached = [{"seconds_to_target": x["seconds"]} for x in curve if x["loss"] <= target]
    return {
        **last,
        **next(iter(reached), {}),
        "target_loss": target,
        "excess_loss": last["loss"] / baseline[-1]["loss"] - 1,
        "times_fewer_bytes": baseline[-1]["sent_bytes"] / last["sent_bytes"],
        "curve": curve,
    }
