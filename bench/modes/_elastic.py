"""`--elastic`: how long training stands still when a job changes, and what a commit costs."""

import json
import statistics
import tempfile
from importlib.metadata import version

from kungfu.bench.errors import BenchError, BenchUsageError
from kungfu.bench.launching import Library
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.reporting import ResultRow
from kungfu.bench.units import spell_size
from kungfu.bench.workload import ELASTIC_ROUND

_NAMES = {"shrink": "a rank leaves", "grow": "a rank joins", "kill": "a rank gets SIGKILL"}
_BASELINES = {
    "copy": "one copy and a barrier",
    "rollback": "the same on all ranks but one",
    "send": "one send to another rank",
}
# The weights, their snapshot, and the expected values or a plain copy.
_COPIES_OF_STATE = 4


def measure_elasticity(run: BenchRun) -> None:
    layout = run.layout
    if layout.remote_facing_address is not None:
        raise BenchUsageError("--elastic needs one clock. Give -H addresses of this machine only")
    run.require_memory("--elastic", max(run.options.sizes) * _COPIES_OF_STATE)
    run.libraries["kungfu"] = f"KungFu {version('kungfu-collective')}"
    run.settings["rounds"] = rounds = run.options.rounds
    flags = ["-min-np", "1", "-max-np", str(layout.ranks), "-blacklist-cooldown-range", "0", "0"]
    for nbytes in run.progress.track(run.options.sizes):
        run.progress.show(f"changing a job with {spell_size(nbytes)} of state")
        with tempfile.NamedTemporaryFile(prefix="kungfu-bench-") as log:
            library = Library("elastic", f"elastic {rounds} {layout.ranks} {nbytes}")
            processes = library.launch(layout, [*library.program, log.name], *flags)
            processes.run_to_end(run.options.timeout * rounds, {})
            events = [json.loads(line) for line in log]
        case = {"case": spell_size(nbytes), "bytes": nbytes}
        run.rows += [case | row for row in summarise_pauses(events, rounds, layout.ranks)]


def summarise_pauses(events: list[ResultRow], rounds: int, ranks: int) -> list[ResultRow]:
    stages = rounds * len(ELASTIC_ROUND)
    ends = [(event["stage"], event["is_right"]) for event in events if event["kind"] == "end"]
    if ends != [(stages, True)] * ranks:
        raise BenchError("wrong result of elastic training: a rank's weights are not as expected.")
    pauses: dict[str, list[float]] = {cause: [] for cause in ELASTIC_ROUND}
    for stage, cause in enumerate(ELASTIC_ROUND * rounds, 1):
        own = [event for event in events if event.get("stage") == stage]
        start = "kill" if cause == "kill" else "stage"
        before = min(event["before"] for event in own if event["kind"] == start and event["before"])
        pauses[cause].append(max(event.get("after", 0) for event in own) - before)
    rows: list[ResultRow] = [
        {"contender": _NAMES[cause], "seconds": statistics.median(times)}
        | {"slowest_seconds": max(times), "round_seconds": times}
        for cause, times in pauses.items()
    ]
    timed = [event for event in events if event["kind"] == "commits"]
    commit, calls = (max(each[key] for each in timed) for key in ("commit", "calls"))
    rows.append({"contender": "commit, no change", "seconds": commit, "collectives": calls})
    for key, name in _BASELINES.items():
        rows.append({"contender": name, "seconds": max(each[key] for each in timed)})
    return rows
