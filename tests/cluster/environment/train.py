"""The one script that every launcher runs. It joins twice, and prints what it found."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil

import kungfu as kf


def listeners():
    sockets = psutil.Process().net_connections("tcp")
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


# MPICH's mpiexec leaks its own listener to the ranks.
inherited = listeners()
kf.barrier()
if "--crash-once" in sys.argv and kf.rank() == 0 and not Path(sys.argv[-1]).exists():
    Path(sys.argv[-1]).touch()
    signal.raise_signal(signal.SIGKILL)
kf.barrier()
kf.shutdown()

kf.init()
(total,) = set(kf.all_reduce(np.full(10_000, 10 ** kf.rank())).tolist())
listening = sorted({address.ip for address in listeners() - inherited})
found = {"place": [kf.rank(), kf.size(), kf.local_size(), total], "listening": listening}
os.write(1, f"found {json.dumps(found)}\n".encode())
