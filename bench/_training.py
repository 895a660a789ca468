"""`--train`: what each way of distributing adds to a whole training step."""

import statistics
from dataclasses import dataclass

from kungfu.bench._cases import Case
from kungfu.bench._contenders import Calls, Variant
from kungfu.bench._errors import BenchError
from kungfu.bench._job import Job, running
from kungfu.bench._layout import Layout
from kungfu.bench._libraries import Gloo, KungFu, Launch, Library, require_torch
from kungfu.bench._models import TRAINED_BATCH, TRAINED_LAYERS, trained_parameters, trained_width
from kungfu.bench._options import Options
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report, Row, case_row
from kungfu.bench._rounds import Timings, race
from kungfu.bench._setup import layout_of, require_free_memory

_ALONE, _GLOO = "no distribution", "DDP on Gloo"
# Each contender's name, and the worker's name for it.
WAYS = {
    _ALONE: "train-alone",
    _GLOO: "train-gloo",
    "DDP on kungfu": "train-backend",
    "DistributedOptimizer": "train-optimizer",
}
# What a rank holds: the import of PyTorch, and weights, gradients, buckets and a spare.
_TORCH_BYTES = 256 << 20
_COPIES_OF_MODEL = 4
# So that --timeout does not have to grow with the length of the run.
_STEPS_PER_REPLAY = 8


@dataclass
class Training(Library):
    name: str

    def __post_init__(self) -> None:
        self.adapter = WAYS[self.name]

    def launch(self, layout: Layout, arguments: list[str]) -> Launch:
        return (Gloo() if self.name == _GLOO else KungFu()).launch(layout, arguments)


def measure_training(options: Options, report: Report, progress: Progress) -> None:
    require_torch("--train")
    layout, width = layout_of(options), trained_width(options.parameters)
    case = Case("training", "float32", trained_parameters(width), "mlp")
    needed = (_TORCH_BYTES + _COPIES_OF_MODEL * case.nbytes) * len(WAYS) * layout.ranks
    require_free_memory("--train", needed, layout, "--parameters or -np")
    report.settings |= {
        "rounds": options.rounds,
        "budget_seconds": options.budget,
        "parameters": case.elements,
        "batch_per_rank": TRAINED_BATCH,
    }
    report.notes.append(
        f"The model has {case.elements:,} parameters in {TRAINED_LAYERS} layers. "
        f"Each rank has a batch of {TRAINED_BATCH} and one PyTorch thread."
    )
    progress.show(f"starting {', '.join(WAYS)}")
    with running([Training(name) for name in WAYS], layout, options.timeout) as jobs:
        report.introduce(jobs)
        for job in jobs:
            job.ask(f"building the model of {job.library.name}", "build", width=width)
        contenders = [Calls(job, Variant()) for job in jobs]
        timings = race(case, contenders, options.rounds, options.budget, progress)
        checks: dict[str, Row] = {_ALONE: {}}
        for job in progress.track(jobs[1:]):
            progress.show(f"checking the weights of {job.library.name}")
            require_identical_weights(job)
            checks[job.library.name] = compare_with_one_process(job)
        report.rows += [
            case_row(case, name) | step_times(name, timings) | checks[name] for name in WAYS
        ]


def step_times(name: str, timings: dict[str, Timings]) -> Row:
    own = timings[name]
    row: Row = {
        "seconds": own.median,
        "p99_seconds": own.p99,
        "round_seconds": own.round_medians,
        "samples": own.count,
    }
    if name != _ALONE:
        added, added_by_gloo = (_added_by_round(each, timings) for each in (name, _GLOO))
        row |= {"added_seconds": statistics.median(added), "round_added_seconds": added}
        # With a tiny model, noise can leave nothing to divide by.
        if (yardstick := statistics.median(added_by_gloo)) > 0:
            row["added_over_gloo"] = row["added_seconds"] / yardstick
    return row


def _added_by_round(name: str, timings: dict[str, Timings]) -> list[float]:
    pairs = zip(timings[name].round_medians, timings[_ALONE].round_medians, strict=True)
    return [step - alone for step, alone in pairs]


def require_identical_weights(job: Job) -> None:
    what = f"training by {job.library.name}"
    digests = [reply["digest"] for reply in job.ask(what, "digest")]
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise BenchError(f"wrong result of {what}: ranks 0 and {rank} have different weights.")


def compare_with_one_process(job: Job) -> Row:
    what = f"training by {job.library.name}"
    while job.ask(what, "replay", steps=_STEPS_PER_REPLAY)[0]["steps_behind"]:
        pass
    return job.ask(what, "compare")[0]
