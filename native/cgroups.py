"""The CPU and memory limits of this process's control group and of those above it.

Containers set them at the root of what they can see, and Slurm and systemd further down. The
launcher sends this module to each host as source, so it must run on Python 3.8 with no other.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

__all__ = ["cpu_quota", "memory_limit"]


class CpuQuota(NamedTuple):
    cpus: float
    group: int  # The same for the processes of one machine that share this quota.


def cpu_quota(process: str = "/proc/self") -> CpuQuota | None:
    """The tightest limit on CPU time, if there is one."""
    quotas = []
    for folder in _folders("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    quotas.append(CpuQuota(quota / period, folder.stat().st_ino))
    return min(quotas, default=None)


def memory_limit(process: str = "/proc/self") -> int:
    """The bytes that the tightest limit allows, or else all that the machine has."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _folders("memory", process):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _folders(controller: str, process: str) -> list[Path]:
    """Those of our group and its ancestors, in version 1's hierarchy and in version 2's."""
    folders = []
    with suppress(OSError, ValueError):
        groups = {}
        for line in os.fsdecode(Path(process, "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = Path(path)
        for line in os.fsdecode(Path(process, "mountinfo").read_bytes()).splitlines():
            fields = line.split(" ")
            kind, options = fields[-3], fields[-1].split(",")
            if kind not in groups or (kind == "cgroup" and controller not in options):
                continue
            root, mount = (Path(re.sub(r"\\(\d{3})", _unescape, field)) for field in fields[3:5])
            # A container may see its own group at the mount, under another name.
            own = groups[kind].relative_to(root) if root in groups[kind].parents else Path()
            folders += [mount / each for each in (own, *own.parents) if ".." not in each.parts]
    return folders


def _unescape(octal: re.Match[str]) -> str:
    return chr(int(octal[1], 8))
