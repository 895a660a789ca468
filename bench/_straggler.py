"""`--train --straggler`: how much of their step rate the other ranks keep beside a slow one."""

import statistics

from kungfu.bench._cases import Case
from kungfu.bench._job import running
from kungfu.bench._libraries import KungFu, require_torch
from kungfu.bench._models import trained_parameters, trained_width
from kungfu.bench._options import Options
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report, Row, case_row
from kungfu.bench._rounds import in_turn
from kungfu.bench._setup import layout_of, require_free_memory

# Each contender's name, and the worker's name for it.
_WAYS = {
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
_TORCH_BYTES = 256 << 20
_COPIES_OF_MODEL = 6


def measure_straggler(options: Options, report: Report, progress: Progress) -> None:
    require_torch("--train")
    layout, width = layout_of(options), trained_width(options.parameters)
    case = Case("training", "float32", trained_parameters(width), "mlp")
    needed = (_TORCH_BYTES + _COPIES_OF_MODEL * case.nbytes * len(_WAYS)) * layout.ranks
    require_free_memory("--straggler", needed, layout, "--parameters or -np")
    steps = _PERIOD * max(1, round(options.budget / _DEVICE_SECONDS / _PERIOD))
    report.settings |= {
        "rounds": options.rounds,
        "steps_per_turn": steps,
        "parameters": case.elements,
        "slowdown": _SLOWDOWN,
        "device_seconds": _DEVICE_SECONDS,
    }
    report.notes.append(
        f"The model has {case.elements:,} parameters. Each step also sleeps for "
        f"{_DEVICE_SECONDS * 1e3:g} ms, as if for a GPU. Rank {layout.ranks - 1} straggles: "
        f"it sleeps until its gradients have taken {_SLOWDOWN} times as long."
    )
    library = KungFu()
    library.adapter = "straggler"
    turns: dict[tuple[str, int], list[list[Row]]] = {}
    progress.show("starting")
    with running([library], layout, options.timeout) as (job,):
        report.introduce([job])
        for name, way in _WAYS.items():
            settings = {"width": width, "period": _PERIOD, "device_seconds": _DEVICE_SECONDS}
            job.ask(f"building the model of {name}", "build", way=way, **settings)
            job.ask(f"warming up {name}", "train", way=way, steps=_PERIOD, slowdown=1)
        for number in range(options.rounds):
            for name in in_turn(list(_WAYS), number):
                progress.show("training", f"round {number + 1}, {name}")
                for slowdown in in_turn([1, _SLOWDOWN], number):
                    turn = job.ask(name, "train", way=_WAYS[name], steps=steps, slowdown=slowdown)
                    turns.setdefault((name, slowdown), []).append(turn)
    report.rows += [
        case_row(case, name) | _compare(turns[name, 1], turns[name, _SLOWDOWN]) for name in _WAYS
    ]


def _compare(even: list[list[Row]], slowed: list[list[Row]]) -> Row:
    """Both hold each round's replies by rank. The straggler is the last rank."""

    def of_others(rounds: list[list[Row]], key: str) -> list[float]:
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
