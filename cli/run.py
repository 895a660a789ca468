"""`kungfu-run`: starts the workers of a job, on this machine and over ssh."""

import sys

from kungfu.cli._command import LaunchCommand
from kungfu.cli.job import run_job

__all__ = ["main"]

_DESCRIPTION = """\
Runs N workers of a program as one job. Hosts that are this machine start directly,
and the others over ssh. The status is 0 if every worker succeeds; otherwise the job
is stopped everywhere, and the status is that of the worker that failed it.
With -min-np, -max-np, -host-discovery-script or -w the job is elastic: it grows,
shrinks and outlives its workers."""

_EXAMPLES = """\
  Four workers on this machine:
    kungfu-run -np 4 python train.py --epochs 3
  Eight on two hosts, over ssh:
    kungfu-run -np 8 -H node1:4,node2:4 -x HF_HOME python train.py
  The same without ssh. Run this on both, with one home folder or KUNGFU_JOB_SECRET:
    kungfu-run -np 8 -H node1:4,node2:4 -nic eth0 python train.py
  Two pretend hosts, to try the network path on one machine:
    kungfu-run -np 4 -H 127.0.0.1:2,127.0.0.2:2 python train.py
  An elastic job, resized from another terminal:
    kungfu-run -np 3 -min-np 1 -max-np 8 python train.py
    kungfu-ctl resize 6
  Output in files only, and at most two hours:
    kungfu-run -np 16 -hostfile hosts -v=false -logdir logs -timeout 2h python train.py
"""


main = LaunchCommand("kungfu-run", _DESCRIPTION, _EXAMPLES, run_job).main

if __name__ == "__main__":
    sys.exit(main())
