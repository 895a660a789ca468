"""What a run found, and the JSON document that holds it."""

import contextlib
import json
import os
import platform
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from kungfu.bench.launching import BenchJob, HostLayout
from kungfu.bench.workload import Case

ResultRow = dict[str, Any]

_FORMAT = "kungfu-bench"
_FORMAT_VERSION = 1


@dataclass
class Report:
    mode: str
    argv: list[str]
    layout: HostLayout
    libraries: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    settings: ResultRow = field(default_factory=dict)
    rows: list[ResultRow] = field(default_factory=list)
    complete: bool = False

    def add_libraries(self, jobs: Sequence[BenchJob]) -> None:
        for job in jobs:
            name = job.library.name
            if name not in self.libraries and (caveat := job.library.caveat(job.layout)):
                self.notes.append(f"{name} uses {caveat}.")
            self.libraries[name] = job.version

    def save(self, path: Path) -> None:
        document = {
            "format": _FORMAT,
            "version": _FORMAT_VERSION,
            "mode": self.mode,
            "complete": self.complete,
            "command": shlex.join(["kungfu-bench", *self.argv]),
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "hardware": hardware(),
            "versions": {
                "python": platform.python_version(),
                "numpy": version("numpy"),
                "kungfu": version("kungfu-collective"),
            },
            "libraries": self.libraries,
            "ranks": self.layout.ranks,
            "hosts": {host.name: host.slots for host in self.layout.hosts},
            "settings": self.settings,
            "notes": self.notes,
            "results": self.rows,
        }
        with replacing(path) as draft:
            draft.write_text(json.dumps(document, indent=2) + "\n")


def case_row(case: Case, contender: str) -> ResultRow:
    return {
        "collective": case.collective,
        "case": case.label,
        "bytes": case.nbytes,
        "dtype": case.dtype,
        "model": case.model,
        "contender": contender,
    }


def speed_row(case: Case, contender: str, seconds: float, ranks: int) -> ResultRow:
    return case_row(case, contender) | {
        "seconds": seconds,
        "algorithm_bytes_per_second": case.nbytes / seconds,
        "bus_bytes_per_second": case.nbytes / seconds * case.bus_factor(ranks),
    }


def hardware() -> ResultRow:
    lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "architecture": platform.machine(),
        "usable_cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
    }


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, so that a failure leaves an earlier file whole."""
    path = path.resolve()
    draft = path.with_name(f".kungfu-bench-{os.getpid()}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
