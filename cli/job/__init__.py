"""One launcher's part in a job, fixed or elastic. `_loop` ties the other files together."""

from kungfu.cli.job._auto_recover import arguments_after
from kungfu.cli.job._environment import cpus_for, gpu_for, threads_for
from kungfu.cli.job._loop import run_job

__all__ = ["arguments_after", "cpus_for", "gpu_for", "run_job", "threads_for"]
