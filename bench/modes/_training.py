"""`--train`: what each way of distributing adds to a whole training step."""

import statistics

from kungfu.bench.errors import BenchError, require_package
from kungfu.bench.launching import BenchJob, Gloo, Library
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import ResultRow
from kungfu.bench.timing import Contender, Timings
from kungfu.bench.workload import TRAINED_BATCH, TRAINED_LAYERS, Case

_ALONE, _GLOO = "no distribution", "DDP on Gloo"
# Each contender's name, and the worker's name for it.
_WORKERS = {
    _ALONE: "train alone",
    _GLOO: "train gloo",
    "DDP on kungfu": "train backend",
    "DistributedOptimizer": "train optimizer",
}
# What a rank holds: the import of PyTorch, and weights, gradients, buckets and a spare.
_TORCH_BYTES = 256 << 20
_COPIES_OF_MODEL = 4
_WIDTH_STEP = 16  # a cache line of float32
# So that --timeout does not have to grow with the length of the run.
_STEPS_PER_REPLAY = 8


def prepare_training(
    run: BenchRun, flag: str, processes: int, model_copies: int
) -> tuple[Case, int]:
    """The case and width of a model with about --parameters. Refuses one that cannot fit."""
    require_package("--train", "torch")
    width = (run.options.parameters / TRAINED_LAYERS) ** 0.5
    width = max(1, round(width / _WIDTH_STEP)) * _WIDTH_STEP
    case = Case("training", "float32", TRAINED_LAYERS * (width + 1) * width, "mlp")
    needed = processes * _TORCH_BYTES + model_copies * case.nbytes
    run.require_memory(flag, needed, "--parameters or -np")
    run.settings |= {"rounds": run.options.rounds, "parameters": case.elements}
    return case, width


def measure_training(run: BenchRun) -> None:
    case, width = prepare_training(run, "--train", len(_WORKERS), _COPIES_OF_MODEL * len(_WORKERS))
    run.settings["batch_per_rank"] = TRAINED_BATCH
    run.notes.append(
        f"The model has {case.elements:,} parameters in {TRAINED_LAYERS} layers. "
        f"Each rank has a batch of {TRAINED_BATCH} and one PyTorch thread."
    )
    libraries = [(Gloo if name == _GLOO else Library)(name, _WORKERS[name]) for name in _WORKERS]
    with run.jobs(*libraries) as jobs:
        for job in jobs:
            job.ask(f"building the model of {job.library.name}", "build", width=width)
        timings = run.time(case, [Contender(library.name, library) for library in libraries])
        checks: dict[str, ResultRow] = {_ALONE: {}}
        for job in run.progress.track(jobs[1:]):
            run.progress.show(f"checking the weights of {job.library.name}")
            require_identical_weights(job)
            checks[job.library.name] = compare_with_one_process(job)
        for name in _WORKERS:
            run.add_row(case, name, step_times(name, timings) | checks[name])


def step_times(name: str, timings: dict[str, Timings]) -> ResultRow:
    row = timings[name].columns()
    if name != _ALONE:
        added, added_by_gloo = (_added_by_round(each, timings) for each in (name, _GLOO))
        row |= {"added_seconds": statistics.median(added), "round_added_seconds": added}
        # With a tiny model, noise can leave nothing to divide by.
        if (baseline := statistics.median(added_by_gloo)) > 0:
            row["added_over_gloo"] = row["added_seconds"] / baseline
    return row


def _added_by_round(name: str, timings: dict[str, Timings]) -> list[float]:
    pairs = zip(timings[name].round_medians, timings[_ALONE].round_medians, strict=True)
    return [step - alone for step, alone in pairs]


def require_identical_weights(job: BenchJob) -> None:
    what = f"training by {job.library.name}"
    digests = [reply["digest"] for reply in job.ask(what, "digest")]
    for rank, digest in enumerate(digests):
        if digest != digests[0]:
            raise BenchError(f"wrong result of {what}: ranks 0 and {rank} have different weights.")


def compare_with_one_process(job: BenchJob) -> ResultRow:
    what = f"training by {job.library.name}"
    while job.ask(what, "replay", steps=_STEPS_PER_REPLAY)[0]["steps_behind"]:
        pass
    return max(job.ask(what, "compare"), key=lambda reply: reply.get("deviation", 0))
