"""`--startup` and `--memory`: what a job costs beside the time of its calls."""

import itertools

from kungfu.bench.modes._run import BenchRun
from kungfu.bench.timing import Timings, rotated
from kungfu.bench.workload import Case

# Connections are made on demand, so count after AUTO has run each of its plans.
_SIZES_BEFORE_COUNTING = (4, 256 << 10, 8 << 20)
# The second call may use staging that the first left untouched.
_CALLS_FOR_MEMORY = 2
# By worker, the shortest program that joins a job, reduces one number, checks it and leaves.
_TRIVIAL_PROGRAMS = {
    "kungfu": "import numpy as np, kungfu as kf\n"
    "assert kf.all_reduce(np.ones(1, 'float32'))[0] == kf.size()",
    "gloo": "import torch, torch.distributed as dist\n"
    "dist.init_process_group('gloo'); x = torch.ones(1); dist.all_reduce(x)\n"
    "assert x[0] == dist.get_world_size(); dist.destroy_process_group()",
    "mpi": "import numpy as np; from mpi4py import MPI\n"
    "x = np.ones(1, 'float32'); MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x)\n"
    "assert x[0] == MPI.COMM_WORLD.size",
}


def measure_startup(run: BenchRun) -> None:
    peers = run.compared_contenders()
    contenders = run.own_contenders() + peers
    run.settings["rounds"] = run.options.rounds
    sockets = {}
    # This comes first, as it also brings every library's files into memory.
    for contender in run.progress.track(contenders):
        run.progress.show(f"counting the sockets of {contender.name}")
        with run.jobs(contender.library) as (job,):
            for size in _SIZES_BEFORE_COUNTING:
                contender.measure(job, Case.of_size("all_reduce", "float32", size, 1), 1)
            sockets[contender.name] = [r["sockets"] for r in job.ask("counting", "count_sockets")]

    timings = {name: Timings() for name in sockets}
    for number in run.progress.track(range(run.options.rounds)):
        for name, library, variant in rotated(contenders, number):
            run.progress.show("timing trivial jobs", name)
            processes = library.launch(run.layout, ["-P", "-c", _TRIVIAL_PROGRAMS[library.worker]])
            variables = {"KUNGFU_ALLREDUCE_STRATEGY": variant.strategy} if variant.strategy else {}
            timings[name].append([processes.run_to_end(run.options.timeout, variables)])
    for contender in contenders:
        own, baselines = timings[contender.name], [] if contender in peers else peers
        row = {
            "contender": contender.name,
            "seconds": own.median,
            "round_seconds": own.round_medians,
            "sockets": sockets[contender.name],
            "ratios": {each.name: own.median / timings[each.name].median for each in baselines},
        }
        run.rows.append(row)


def measure_memory(run: BenchRun) -> None:
    contenders = run.own_contenders() + run.compared_contenders()
    if "shared" in run.options.arrays:
        run.notes.append("With shared arrays, the pages read of other ranks' arrays count too.")
    run.require_memory_for_cases(1)
    for case, each in run.progress.track(list(itertools.product(run.cases(), contenders))):
        run.progress.show(f"measuring the memory of {case.collective} {case.label} by {each.name}")
        # A new job each time, as a library may keep what it once allocated.
        with run.jobs(each.library) as (job,):
            replies = each.ask(job, "measure_memory", case, _CALLS_FOR_MEMORY)
        largest = {key: max(reply[key] for reply in replies) for key in replies[0]}
        run.add_row(case, each.name, largest)
