"""The smallest job, and a way to start its ranks with variables of a test's choosing."""

import subprocess
import sys
from contextlib import ExitStack

from support.services import clean_environ, running

# Prints its rank, the size, and the sum of 10**rank.
SUM = [
    *(sys.executable, "-P", "-c"),
    "import os, numpy as np, kungfu as kf; total = kf.all_reduce(np.array(10 ** kf.rank())); "
    "os.write(1, f'{kf.rank()} {kf.size()} {total}\\n'.encode())",
]


def run_side_by_side(*commands):
    """Runs each `(command, variables)`, and returns each one's status and output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        started = [
            stack.enter_context(running(command, env=clean_environ(**variables), **pipes))
            for command, variables in commands
        ]
        outputs = [process.communicate(timeout=100)[0] for process in started]
    return [(process.returncode, output) for process, output in zip(started, outputs, strict=True)]
