"""`kungfu-ctl doctor`: runs a probe on each host, as `kungfu-run` would run a job."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli._supervisor import supervise
from kungfu.cli.flags import SECTIONS, Flag, LaunchOptions, boolean, some_text
from kungfu.cli.job import run_job
from kungfu.cli.subcommands._subcommand import JOB_FLAGS, Subcommand
from kungfu.cluster.environment import parse_duration
from kungfu.cluster.hosts import Host
from kungfu.native.formatting import count_text, printable

Check = dict[str, Any]
# The lines that ranks have printed, by host and stream.
_Logs = defaultdict[tuple[str, str], list[str]]

_LAUNCHER_FIELDS = {
    *("hosts", "hostfile", "network_interfaces", "family", "port_range", "encrypt"),
    *("user", "ssh_port", "identity_file", "remote_shell", "exports"),
}
_START_SECONDS = 60.0
# Stopping a rank that is stuck in the driver takes the rest of the minute.
_TOTAL_SECONDS, _GPU_SECONDS = 180.0, 50.0


class _Examination:
    """Runs the doctor's jobs against one deadline, and prints their checks."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._python = values, values.get("python", sys.executable)
        seconds = values.get("timeout") or (_GPU_SECONDS if values.get("gpu") else _TOTAL_SECONDS)
        self._deadline = time.monotonic() + seconds
        self.failures = self.status = 0

    def check_hosts(self, hosts: Sequence[Host]) -> list[Check]:
        """Returns all that was found on each host, merged."""
        program = ["_doctor_probe", *["gpu"] * self._values.get("gpu", False)]
        # The probe counts the GPUs, so it must see them all.
        logs = self._run(program, hosts, allow_nvlink=True)
        version, facts = metadata.version("kungfu-collective"), []
        for rank, host in enumerate(hosts):
            checks, errors = _checks_of(rank, logs), logs[host.name, "stderr"]
            if not checks and errors:
                fix = f"Install KungFu {version} there for {self._python}, "
                fix += "or name another with -python."
                checks = [{"check": "start", "found": errors[-1], "fix": fix}]
            elif "Traceback" in "".join(errors):
                fix = "Mend that on this host, and run the doctor again."
                checks.append({"check": "probe", "found": errors[-1], "fix": fix})
            for check in checks:
                if check["check"] == "version" and check["found"] != version:
                    check["fix"] = f"This machine has {version}. Install the same on every host."
            self._print(host.name, _name_peers(checks, hosts))
            facts.append({key: value for check in checks for key, value in check.items()})
        return facts

    def check_gpus(self, hosts: Sequence[Host], path: str) -> bool:
        """Runs a rank for each slot, or two on a lone GPU. Returns whether all went well."""
        gpus = sum(host.slots for host in hosts)
        ranks = max(gpus, 2)
        variables = ("KUNGFU_NCCL", "0") if path == "host" else ("NCCL_DEBUG", "WARN")
        logs = self._run(
            ["_doctor_gpu", path],
            hosts if gpus > 1 else [replace(hosts[0], slots=ranks)],
            allow_nvlink=gpus == 1,
            strategy="AUTO",
            exports=[*self._values.get("exports", ()), variables],
            # NCCL gets half of this to connect, and so gives up in time to say why.
            call_timeout=1.5 * self._time_left(),
        )
        # The rank that failed by itself, or else any that failed, speaks for all.
        checks = max(
            (_checks_of(rank, logs) for rank in range(ranks)),
            key=lambda own: [any(each.get(key) for each in own) for key in ("is_cause", "fix")],
        )
        lines = [line for log in logs.values() for line in log]
        warnings = [line.partition("NCCL WARN ")[2] for line in lines if "NCCL WARN " in line]
        if (has_failed := any(check["fix"] for check in checks)) and warnings:
            checks.append({"check": "NCCL warned", "found": warnings[0], "fix": "", "note": ""})
        way = "off" if path == "host" else "on"
        self._print(f"{ranks} ranks on {count_text(gpus, 'GPU')}, with NCCL {way}", checks)
        return not (has_failed or self.status)

    def _time_left(self) -> float:
        return max(round(self._deadline - time.monotonic(), 1), 0.1)

    def _run(self, program: list[str], hosts: Sequence[Host], **options: Any) -> _Logs:
        given = {field: self._values[field] for field in _LAUNCHER_FIELDS & self._values.keys()}
        options = given | options | {"hosts": hosts, "hostfile": ()}
        logs: _Logs = defaultdict(list)
        with tempfile.TemporaryDirectory(prefix="kungfu-doctor-") as folder:
            launch = LaunchOptions(
                [self._python, "-m", f"kungfu.cli.subcommands.{program[0]}", *program[1:]],
                **options,
                size=sum(host.slots for host in hosts),
                echo=False,
                quiet=True,
                log_directory=folder,
                directory="/",
                start_timeout=_START_SECONDS,
                timeout=self._time_left(),
                grace=1.0,
            )
            self.status |= supervise(run_job, launch)
            for path in sorted(Path(folder).iterdir()):
                host, _, stream, _ = path.name.rsplit(".", 3)
                logs[host, stream] += path.read_text(errors="replace").splitlines()
        return logs

    def _print(self, title: str, checks: list[Check]) -> None:
        if checks:
            print(title)
        for check in checks:
            mark = "FAIL" if check["fix"] else "note" if "note" in check else "ok"
            print(f"  {mark:4}  {check['check']:13}  {printable(check['found'])}")
            if advice := check["fix"] or check.get("note"):
                print(f"{'':23}{printable(advice)}")
            self.failures += bool(check["fix"])
        sys.stdout.flush()


def _doctor(words: list[str], values: Mapping[str, Any]) -> None:
    if given := [flag.names for flag in JOB_FLAGS if flag.field in values]:
        raise CommandLineError(f"doctor checks hosts, not a job. Leave out -{given[0]}")
    hosts = values.get("hostfile") or values.get("hosts") or [Host("127.0.0.1")]
    examination = _Examination(values)
    facts = examination.check_hosts([replace(host, slots=1) for host in hosts])
    if values.get("gpu") and not examination.status and all("gpus" in own for own in facts):
        hosts = [replace(host, slots=own["gpus"]) for host, own in zip(hosts, facts, strict=True)]
        if examination.check_gpus(hosts, "host") and all("has_nccl" in own for own in facts):
            examination.check_gpus(hosts, "nccl")
    if examination.failures:
        raise LaunchError(f"{count_text(examination.failures, 'check')} failed")
    if examination.status:
        raise LaunchError("the checks could not run, for the reason above")
    print("Every check passed.")


def _checks_of(rank: int, logs: _Logs) -> list[Check]:
    """A check's last line replaces its earlier ones."""
    lines = (line for (_, stream), log in logs.items() if stream == "stdout" for line in log)
    checks = [json.loads(line) for line in lines if line.startswith(f'{{"rank": {rank},')]
    return list({(check["check"], check.get("peer")): check for check in checks}.values())


def _name_peers(checks: list[Check], hosts: Sequence[Host]) -> list[Check]:
    """Also sums the pings up in one line."""
    timed = sorted((c["seconds"], hosts[c["peer"]].name) for c in checks if "seconds" in c)
    checks = [
        c | {"found": f"to {hosts[c['peer']].name}: {c['found']}"} if "peer" in c else c
        for c in checks
        if "seconds" not in c
    ]
    if timed:
        ends = dict.fromkeys([timed[0], timed[-1]])
        trips = ", ".join(f"{seconds * 1e3:.3g} ms to {name}" for seconds, name in ends)
        checks.append({"check": "round trip", "found": trips, "fix": ""})
    return checks


_GPU = "Also check calls on GPU arrays, with a rank for each GPU, without NCCL and with it."
_TIMEOUT = "Give up after this long (default 3m, or 50s with -gpu)."
_PYTHON = "The Python that jobs will use, as in -python python3 (default: the one running now)."
DOCTOR = Subcommand(
    "",
    "Check this machine, or the hosts of -H and the links between them.",
    [
        *(flag for flags in SECTIONS.values() for flag in flags if flag.field in _LAUNCHER_FIELDS),
        Flag("python", "python", "PROGRAM", some_text, _PYTHON),
        Flag("gpu", "gpu", "", boolean, _GPU),
        Flag("timeout", "timeout", "DURATION", parse_duration, _TIMEOUT),
    ],
    _doctor,
)
