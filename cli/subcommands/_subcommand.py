"""What the subcommands of `kungfu-ctl` share: their shape, and finding the job."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli.flags import Flag, existing_file, job_name, store_url, whole_number
from kungfu.cli.store import StoreAccess, choose_job_id, find_local_jobs
from kungfu.cluster.stores import Store
from kungfu.transport.secret import read_secret_file

# fmt: off
JOB_FLAGS = [
    Flag("job-id", "job_id", "NAME", job_name,
         "The job with this id. Needed only where there are several."),
    Flag("pid", "pid", "PID", whole_number(1, 2**31),
         "The job of the kungfu-run on this machine that has this process id."),
    Flag("rendezvous", "rendezvous", "URL", store_url,
         "Reach the job in this store, and not through a launcher on this machine."),
    Flag("secret-file", "secret_file", "FILE", existing_file,
         "With -rendezvous, read the job's secret from FILE, in place of the default."),
]
# fmt: on


class NoJobError(LaunchError):
    """No launcher on this machine runs the job."""


class Subcommand(NamedTuple):
    """One command of `kungfu-ctl`."""

    arguments: str
    """The arguments' names, separated by spaces."""
    help: str
    flags: list[Flag]
    run: Callable[[list[str], Mapping[str, Any]], None]
    """Takes the arguments, and the flags' values by field."""


def open_job(values: Mapping[str, Any], *, elastic_only: bool = False) -> Store:
    """The store of the job that `JOB_FLAGS` select."""
    pid, url, file = values.get("pid"), values.get("rendezvous"), values.get("secret_file")
    if pid and url:
        raise CommandLineError("-pid and -rendezvous each name a job. Give one of them")
    job_id = values.get("job_id") or (None if pid else os.environ.get("KUNGFU_JOB_ID") or None)
    jobs = [] if url else find_local_jobs(job_id, pid)
    jobs = [job for job in jobs if job.is_elastic or not elastic_only]
    if not jobs and not pid and (url := url or os.environ.get("KUNGFU_RENDEZVOUS")):
        secret = read_secret_file(file, "-secret-file") if file else b""
        return StoreAccess(url, choose_job_id(job_id, url, is_private=False), secret).open()
    if not jobs:
        which = f" with the id {job_id!r}" * bool(job_id) + f" in process {pid}" * bool(pid)
        kind, flag = ("elastic job", " -min-np") if elastic_only else ("job", "")
        raise NoJobError(
            f"you run no {kind}{which} on this machine. Start one with kungfu-run{flag}, "
            "or reach one elsewhere with -rendezvous"
        )
    # Launchers of one job may spell its store's address differently, and then the user chooses.
    if len({job.access for job in jobs}) > 1:
        lines = [f"  -pid {job.pid}  -job-id {job.job_id}  {job.program}" for job in jobs]
        raise LaunchError("\n".join(["several launchers run here. Choose one:", *lines]))
    if jobs[0].access is None:
        raise LaunchError(f"the launcher in process {jobs[0].pid} does not answer. Is it stopped?")
    return jobs[0].access.open()
