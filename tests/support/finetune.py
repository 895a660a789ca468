"""`make finetune`: a kill and a resize must not change the losses of examples/finetune_gpt2.py."""

import os
import re
import signal
import subprocess
import sys

from support import BIN, ROOT
from support.elastic import kill_tree

STEPS = 20
EXAMPLE = [sys.executable, ROOT / "examples/finetune_gpt2.py", "--steps", str(STEPS)]


def run(flags, options, is_disturbed):
    """Each step's loss, and the job's size in each membership."""
    command = ["timeout", "1500", BIN / "kungfu-run", "-q", *flags.split(), *EXAMPLE, *options]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    losses, sizes = {}, []
    try:
        for line in launcher.stdout:
            print(line, end="", flush=True)
            if found := re.search(r"process (\d+) is rank 0 of (\d+)", line):
                rank_0, sizes = int(found[1]), [*sizes, int(found[2])]
            elif found := re.search(r"step (\d+): loss (.*)", line):
                losses[int(found[1])] = float(found[2])
                if is_disturbed and found[1] == "3" and len(sizes) == 1:
                    os.kill(rank_0, signal.SIGKILL)
                elif is_disturbed and found[1] == "4":
                    ask = [BIN / "kungfu-ctl", "resize", "3", "-job-id", flags.split()[-1]]
                    subprocess.run(ask, check=True, timeout=60)
        assert launcher.wait() == 0
    finally:
        kill_tree(launcher)
    return [losses[step] for step in range(1, STEPS + 1)], sizes


if __name__ == "__main__":
    expected, _ = run("-np 1", [], False)
    for options in ([], ["--sharded"]):
        losses, sizes = run(f"-np 2 -min-np 1 -job-id finetune{os.getpid()}", options, True)
        error = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
        print(f"{options}: sizes {sizes}, losses within {error:.0e} of an undisturbed run's")
        assert sizes == [2, 1, 3] and error < 1e-3 and expected[-1] < expected[0]
