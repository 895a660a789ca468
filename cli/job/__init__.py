"""One launcher's part in a job, fixed or elastic. `_loop` ties the other files together."""

from kungfu.cli.job._auto_recover import arguments_after as arguments_after
from kungfu.cli.job._environment import cpus_for as cpus_for
from kungfu.cli.job._environment import gpu_for as gpu_for
from kungfu.cli.job._loop import run_job as run_job
from kungfu.cli.job._spec import DEFAULT_PORT as DEFAULT_PORT
