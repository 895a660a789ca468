"""`kungfu-rrun`: `kungfu-run`, with every host reached over ssh."""

import sys

from kungfu.cli._command import LaunchCommand
from kungfu.cli.job import run_job

__all__ = ["main"]

_DESCRIPTION = """\
Like kungfu-run, but logs in to every host, at its public address, even one that is
this machine. The hosts need not be able to connect back. -self and -nic have no
effect, since the host list already gives every worker its address."""

_EXAMPLES = """\
  From a laptop, on two cloud machines with private and public addresses:
    kungfu-rrun -np 8 -H 10.0.0.2:4:203.0.113.2,10.0.0.3:4:203.0.113.3 \\
        -u ubuntu -wdir /home/ubuntu/project python3 train.py
"""


main = LaunchCommand("kungfu-rrun", _DESCRIPTION, _EXAMPLES, run_job, always_ssh=True).main

if __name__ == "__main__":
    sys.exit(main())
