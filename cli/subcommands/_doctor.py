"""`kungfu-ctl doctor`: runs a probe on each host, as `kungfu-run` would run a job."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli._supervisor import supervise
from kungfu.cli.flags import SECTIONS, Flag, LaunchOptions, some_text
from kungfu.cli.job import run_job
from kungfu.cli.subcommands._subcommand import JOB_FLAGS, Subcommand
from kungfu.cluster.hosts import Host
from kungfu.native.formatting import count_text, printable

Check = dict[str, Any]

_LAUNCHER_FIELDS = {
    *("hosts", "hostfile", "network_interfaces", "family", "port_range", "encrypt"),
    *("user", "ssh_port", "identity_file", "remote_shell", "exports"),
}
_START_SECONDS, _TOTAL_SECONDS = 60.0, 180.0


def _doctor(words: list[str], values: Mapping[str, Any]) -> None:
    if given := [flag.names for flag in JOB_FLAGS if flag.field in values]:
        raise CommandLineError(f"doctor checks hosts, not a job. Leave out -{given[0]}")
    listed = values.get("hostfile") or values.get("hosts") or [Host("127.0.0.1")]
    hosts = [dataclasses.replace(host, slots=1) for host in listed]
    python = values.get("python", sys.executable)
    with tempfile.TemporaryDirectory(prefix="kungfu-doctor-") as folder:
        options = LaunchOptions(
            [python, "-m", "kungfu.cli.subcommands._doctor_probe"],
            **{field: values[field] for field in _LAUNCHER_FIELDS if field in values},
            size=len(hosts),
            echo=False,
            quiet=True,
            log_directory=folder,
            directory="/",
            start_timeout=_START_SECONDS,
            timeout=_TOTAL_SECONDS,
        )
        options.hosts, options.hostfile = hosts, ()
        status = supervise(run_job, options)
        checks = _read_checks(Path(folder), hosts, python)
    failures = _report(checks, hosts)
    if failures or status:
        reason = f"{count_text(failures, 'check')} failed"
        raise LaunchError(reason if failures else "the checks could not run, for the reason above")
    print("Every check passed.")


def _read_checks(folder: Path, hosts: Sequence[Host], python: str) -> list[Check]:
    def lines_of(host: Host, stream: str) -> list[str]:
        paths = [p for p in folder.iterdir() if p.name.rsplit(".", 3)[::2] == [host.name, stream]]
        return [line for path in paths for line in path.read_text(errors="replace").splitlines()]

    checks: list[Check] = []
    version = metadata.version("kungfu-collective")
    for rank, host in enumerate(hosts):
        own = [json.loads(line) for line in lines_of(host, "stdout") if line.startswith('{"rank"')]
        if not own and (errors := lines_of(host, "stderr")):
            fix = f"Install KungFu {version} there for {python}, or name another with -python."
            own = [{"rank": rank, "check": "start", "found": errors[-1], "fix": fix}]
        elif (errors := lines_of(host, "stderr")) and "Traceback" in "".join(errors):
            fix = "Mend that on this host, and run the doctor again."
            own.append({"rank": rank, "check": "probe", "found": errors[-1], "fix": fix})
        for check in own:
            if check["check"] == "version" and check["found"] != version:
                check["fix"] = f"This machine has {version}. Install the same on every host."
        checks += own
    return checks


def _report(checks: list[Check], hosts: Sequence[Host]) -> int:
    """Prints the checks, and returns how many failed."""
    for rank, host in enumerate(hosts):
        own = [check for check in checks if check["rank"] == rank]
        if timed := sorted((c["seconds"], hosts[c["peer"]].name) for c in own if "seconds" in c):
            ends = dict.fromkeys([timed[0], timed[-1]])
            trips = ", ".join(f"{seconds * 1e3:.3g} ms to {name}" for seconds, name in ends)
            own.append({"check": "round trip", "found": trips, "fix": ""})
        if own:
            print(host.name)
        for check in (check for check in own if "seconds" not in check):
            to = f"to {hosts[check['peer']].name}: " if "peer" in check else ""
            mark = "FAIL" if check["fix"] else "ok"
            print(f"  {mark:4}  {check['check']:13}  {printable(to + check['found'])}")
            if check["fix"]:
                print(f"{'':23}{printable(check['fix'])}")
    sys.stdout.flush()
    return sum(bool(check["fix"]) for check in checks)


_PYTHON = "The Python that jobs will use, as in -python python3 (default: the one running now)."
DOCTOR = Subcommand(
    "",
    "Check this machine, or the hosts of -H and the links between them.",
    [
        *(flag for flags in SECTIONS.values() for flag in flags if flag.field in _LAUNCHER_FIELDS),
        Flag("python", "python", "PROGRAM", some_text, _PYTHON),
    ],
    _doctor,
)
