"""Runs a function as the ranks of a job on this machine, with no launcher.

`_job` gives the ranks their variables, finds the one at fault and stops them all. Each tells how
it ended through `_report`. `_fresh` starts them as new interpreters, with `_pickling` and
`_output`. The ranks of `kungfu.cmd.launch_multiprocess` are forked instead.
"""

from kungfu._core._launching._fresh import launch as launch
from kungfu._core._launching._job import LocalJob as LocalJob
