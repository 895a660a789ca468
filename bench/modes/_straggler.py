"""`--train --straggler`: how much of their step rate the other ranks keep beside a slow one."""

import statistics

from kungfu.bench.launching import Library
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.modes._training import prepare_training
from kungfu.bench.reporting import ResultRow
from kungfu.bench.timing import rotated

# Each contender's name, and the worker's name for it.
_METHODS = {
    "no distribution": "alone",
    "synchronous SGD": "synchronous",
    "local SGD": "local",
    "gradient push, overlap 1": "push",
    "pair averaging": "pairs",
}
_SLOWDOWN = 5
# If steps were all CPU time, the others would gain from the core that the straggler leaves idle.
_DEVICE_SECONDS = 0.02
_PERIOD = 8  # of local SGD. A turn is a whole number of them.
_COPIES_OF_MODEL = 6


def measure_straggler(run: BenchRun) -> None:
    case, width = prepare_training(run, "--straggler", 1, _COPIES_OF_MODEL * len(_METHODS))
    steps = _PERIOD * max(1, round(run.options.budget / _DEVICE_SECONDS / _PERIOD))
    run.settings |= {
        "steps_per_turn": steps,
        "slowdown": _SLOWDOWN,
        "device_seconds": _DEVICE_SECONDS,
    }
    run.notes.append(
        f"The model has {case.elements:,} parameters. Each step also sleeps for "
        f"{_DEVICE_SECONDS * 1e3:g} ms, as if for a GPU. Rank {run.layout.ranks - 1} straggles: "
        f"it sleeps until its gradients have taken {_SLOWDOWN} times as long."
    )
    turns: dict[tuple[str, int], list[list[ResultRow]]] = {}
    with run.jobs(Library("kungfu", "straggler")) as (job,):
        for name, method in _METHODS.items():
            settings = {"width": width, "period": _PERIOD, "device_seconds": _DEVICE_SECONDS}
            job.ask(f"building the model of {name}", "build", method=method, **settings)
            job.ask(f"warming up {name}", "train", method=method, steps=_PERIOD, slowdown=1)
        for number in range(run.options.rounds):
            for name, method in rotated(list(_METHODS.items()), number):
                run.progress.show("training", f"round {number + 1}, {name}")
                for slowdown in rotated([1, _SLOWDOWN], number):
                    turn = job.ask(name, "train", method=method, steps=steps, slowdown=slowdown)
                    turns.setdefault((name, slowdown), []).append(turn)
    for name in _METHODS:
        run.add_row(case, name, compare_rates(turns[name, 1], turns[name, _SLOWDOWN]))


def compare_rates(even: list[list[ResultRow]], slowed: list[list[ResultRow]]) -> ResultRow:
    """Compares turns without and with a straggler, the last rank. Both hold replies by round."""

    def of_others(rounds: list[list[ResultRow]], key: str) -> list[float]:
        return [statistics.mean(reply[key] for reply in turn[:-1]) for turn in rounds]

    before, after = of_others(even, "rate"), of_others(slowed, "rate")
    kept = [slow / fast for slow, fast in zip(after, before, strict=True)]
    row = {
        "steps_per_second": statistics.median(before),
        "steps_per_second_beside_straggler": statistics.median(after),
        "stragglers_steps_per_second": statistics.median(turn[-1]["rate"] for turn in slowed),
        "kept": statistics.median(kept),
        "round_kept": kept,
    }
    if "exchanges_per_step" in slowed[0][0]:
        row["exchanges_per_step"] = statistics.median(of_others(slowed, "exchanges_per_step"))
    return row
