"""What a run found, and the JSON and CSV that hold it."""

import csv
import io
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
from kungfu.bench.machine import processor
from kungfu.bench.options import Options
from kungfu.bench.reporting._spread import interval
from kungfu.bench.reporting._verdict import SizeRange, find_verdict
from kungfu.bench.workload import Case
from kungfu.transport.files import atomic_write

ResultRow = dict[str, Any]

PLAIN_TCP = "plain TCP"  # a yardstick, which is timed like a contender


@dataclass
class Report:
    options: Options
    layout: HostLayout  # that of -np and -H, unless the mode makes hosts of its own
    libraries: dict[str, str] = field(default_factory=dict)
    processors: dict[str, str] = field(default_factory=dict)  # each with KungFu's methods on it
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
            "op": case.op,
        }
        self.rows.append(of_case | {"contender": contender} | columns)

    def add_speeds(self, case: Case, contender: str, columns: ResultRow) -> None:
        """Adds a row with the bandwidths that follow from its seconds."""
        speed = case.nbytes / columns["seconds"]
        columns["algorithm_bytes_per_second"] = speed
        columns["bus_bytes_per_second"] = speed * case.bus_factor(self.layout.ranks)
        self.add_row(case, contender, columns)

    @property
    def compares_strategies(self) -> bool:
        return len(self.options.strategy or ()) > 1

    def verdict(self) -> list[SizeRange]:
        if self.options.mode not in ("time", "limited_links", "predict"):
            return []
        rows = [row for row in self.rows if row["contender"] != PLAIN_TCP]
        return find_verdict(rows, among_strategies=self.compares_strategies)

    def save_csv(self, path: Path) -> None:
        rows = []
        for row in self.rows:
            cells = {key: value for key, value in row.items() if not isinstance(value, list | dict)}
            if rounds := row.get("round_seconds"):
                cells["low_seconds"], cells["high_seconds"] = interval(rounds)
            rows.append(cells | {f"time / {k}": v for k, v in row.get("ratios", {}).items()})
        writer = csv.DictWriter(text := io.StringIO(), {key: 0 for row in rows for key in row})
        writer.writeheader()
        writer.writerows(rows)
        with atomic_write(path) as file:
            file.write(text.getvalue().encode())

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
            "processors": self.processors,
            "ranks": self.layout.ranks,
            "hosts": self.layout.hosts,
            "settings": self.settings,
            "notes": self.notes,
            "results": self.rows,
            "verdict": [each._asdict() for each in self.verdict()],
        }
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")


def spell_call(collective: str, op: str) -> str:
    return collective if op == "sum" else f"{collective} ({op})"


def hardware() -> ResultRow:
    return {
        "cpu": processor(),
        "architecture": platform.machine(),
        "usable_cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
    }
