"""What a run found, and the JSON document that holds it."""

import json
import os
import platform
import shlex
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from kungfu.bench.launching import HostLayout
from kungfu.bench.options import Options
from kungfu.bench.workload import Case
from kungfu.transport.files import atomic_write

ResultRow = dict[str, Any]


@dataclass
class Report:
    options: Options
    layout: HostLayout  # that of -np and -H, unless the mode makes hosts of its own
    libraries: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    settings: ResultRow = field(default_factory=dict)
    rows: list[ResultRow] = field(default_factory=list)
    complete: bool = False

    def add_row(self, case: Case, contender: str, columns: ResultRow) -> None:
        of_case = {
            "collective": case.collective,
            "case": case.label,
            "bytes": case.nbytes,
            "dtype": case.dtype,
            "model": case.model,
        }
        self.rows.append(of_case | {"contender": contender} | columns)

    def add_speeds(self, case: Case, contender: str, columns: ResultRow) -> None:
        """Adds a row with the bandwidths that follow from its seconds."""
        speed = case.nbytes / columns["seconds"]
        columns["algorithm_bytes_per_second"] = speed
        columns["bus_bytes_per_second"] = speed * case.bus_factor(self.layout.ranks)
        self.add_row(case, contender, columns)

    def save(self, path: Path) -> None:
        document = {
            "format": "kungfu-bench",
            "version": 1,
            "mode": self.options.mode,
            "complete": self.complete,
            "command": shlex.join(["kungfu-bench", *self.options.argv]),
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "hardware": hardware(),
            "versions": {
                "python": platform.python_version(),
                "numpy": version("numpy"),
                "kungfu": version("kungfu-collective"),
            },
            "libraries": self.libraries,
            "ranks": self.layout.ranks,
            "hosts": self.layout.hosts,
            "settings": self.settings,
            "notes": self.notes,
            "results": self.rows,
        }
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")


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
