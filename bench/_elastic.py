"""`--elastic`: how long training stands still when a job changes, and what a commit costs."""

import contextlib
import json
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

from kungfu.bench._errors import BenchError, UsageError
from kungfu.bench._layout import Layout
from kungfu.bench._libraries import Launch, _kungfu_run
from kungfu.bench._options import Options
from kungfu.bench._processes import Processes
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report, Row
from kungfu.bench._setup import layout_of, require_free_memory
from kungfu.bench._units import spell_size

# What ends each stage of a round.
_ROUND = ("shrink", "grow", "kill", "grow")
_NAMES = {"shrink": "a rank leaves", "grow": "a rank joins", "kill": "a rank gets SIGKILL"}
# The weights, two snapshots, two plain copies and the expected values.
_COPIES_OF_STATE = 6


def measure_elasticity(options: Options, report: Report, progress: Progress) -> None:
    report.layout = layout = layout_of(options)
    if layout.ranks < 2:
        raise UsageError("--elastic needs -np 2 or more")
    if layout.outward_address is not None:
        raise UsageError("--elastic needs one clock. Give -H addresses of this machine only")
    needed = max(options.sizes) * _COPIES_OF_STATE * layout.ranks
    require_free_memory("--elastic", needed, layout, "--sizes")
    report.libraries["kungfu"] = f"KungFu {version('kungfu-collective')}"
    report.settings["rounds"] = options.rounds
    for nbytes in progress.track(options.sizes):
        progress.show(f"changing a job with {spell_size(nbytes)} of state")
        notes = _run_job(layout, nbytes, options.rounds, options.timeout)
        case = {"case": spell_size(nbytes), "bytes": nbytes}
        report.rows += [case | row for row in summarise(notes, options.rounds, layout.ranks)]


def summarise(notes: list[Row], rounds: int, ranks: int) -> list[Row]:
    stages = rounds * len(_ROUND)
    ends = [(note["stage"], note["is_right"]) for note in notes if note["event"] == "end"]
    if ends != [(stages, True)] * ranks:
        raise BenchError("wrong result of elastic training: a rank's weights are not as expected.")
    pauses: dict[str, list[float]] = {cause: [] for cause in _ROUND}
    for stage, cause in enumerate(_ROUND * rounds, 1):
        own = [note for note in notes if note.get("stage") == stage]
        start = "kill" if cause == "kill" else "stage"
        before = min(note["before"] for note in own if note["event"] == start and note["before"])
        pauses[cause].append(max(note.get("after", 0) for note in own) - before)
    rows: list[Row] = [
        {"contender": _NAMES[cause], "seconds": statistics.median(times)}
        | {"slowest_seconds": max(times), "round_seconds": times}
        for cause, times in pauses.items()
    ]
    timed = [note for note in notes if note["event"] == "commits"]
    commit, copy, calls = (max(note[key] for note in timed) for key in ("commit", "copy", "calls"))
    return [
        *rows,
        {"contender": "commit, no change", "seconds": commit, "collectives": calls},
        {"contender": "one copy and a barrier", "seconds": copy},
    ]


def _run_job(layout: Layout, nbytes: int, rounds: int, timeout: float) -> list[Row]:
    flags = ["-min-np", "1", "-max-np", str(layout.ranks), "-blacklist-cooldown-range", "0", "0"]
    with tempfile.TemporaryDirectory(prefix="kungfu-bench-") as folder:
        (log := Path(folder, "notes")).touch()
        numbers = map(str, (rounds, layout.ranks, nbytes))
        program = [
            "-P",
            "-m",
            "kungfu.bench._worker._elastic",
            str(log),
            ",".join(_ROUND),
            *numbers,
        ]
        launch = Launch(_kungfu_run(layout, flags, program, 0), {})
        with contextlib.closing(Processes("elastic", launch, {})) as processes:
            processes.wait(timeout * rounds)
        return [json.loads(line) for line in log.read_text().splitlines()]
