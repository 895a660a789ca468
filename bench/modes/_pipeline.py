"""`--train --pipeline`: the step of a two-stage pipeline on our torch backend, and on Gloo."""

from kungfu.bench.launching import Gloo, Library
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.modes._training import compare_with_one_process, prepare_training
from kungfu.bench.timing import Contender
from kungfu.bench.workload import MICROBATCHES, TRAINED_BATCH

_COPIES_OF_MODEL = 4  # of a rank's stage, and of the model that checks it


def measure_pipeline(run: BenchRun) -> None:
    case, width = prepare_training(run, "--pipeline", 2, 2 * _COPIES_OF_MODEL)
    schedule = run.options.pipeline
    run.settings |= {"schedule": schedule, "microbatches": MICROBATCHES}
    run.notes.append(
        f"The model has {case.elements:,} parameters in two stages. "
        f"A step is {MICROBATCHES} microbatches of {TRAINED_BATCH}, and each rank has one thread."
    )
    ours = Library(f"{schedule} on kungfu", f"pipeline backend {schedule}")
    gloo = Gloo(f"{schedule} on Gloo", f"pipeline gloo {schedule}")
    with run.jobs(ours, gloo) as jobs:
        for job in jobs:
            job.ask(f"building the model of {job.library.name}", "build", width=width)
        timings = run.time(case, [Contender(each.name, each) for each in (ours, gloo)])
        run.progress.show("checking the weights")
        checks = [compare_with_one_process(job) for job in jobs]
    ratios = {gloo.name: timings[ours.name].median / timings[gloo.name].median}
    for name, check, own_ratios in zip(timings, checks, (ratios, {}), strict=True):
        run.add_row(case, name, timings[name].columns() | check | {"ratios": own_ratios})
