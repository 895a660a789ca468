"""One launcher's part in a job, fixed or elastic. `_loop` ties the other files together."""

from kungfu.cli.job._auto_recover import arguments_after
from kungfu.cli.job._loop import run_job
from kungfu.cli.job._resources import cpus_for, gpu_for, threads_for

__all__ = ["arguments_after", "cpus_for", "gpu_for", "run_job", "threads_for"]
