"""The one script that every launcher runs. It joins twice, and prints what it found."""

import json
import os
import signal
import sys
from contextlib import closing
from pathlib import Path

from kungfu.cluster import Rendezvous, Settings, discover_job

job = discover_job(os.environ)
for generation in range(2):
    with closing(Rendezvous(job, Settings.from_environ(os.environ), generation)) as rendezvous:
        addresses = rendezvous.exchange(f"{job.host}:{10**job.rank}")
        if "--crash-once" in sys.argv and job.rank == 0 and not Path(sys.argv[-1]).exists():
            Path(sys.argv[-1]).touch()
            signal.raise_signal(signal.SIGKILL)
total = sum(int(address.rpartition(":")[2]) for address in addresses)
found = [job.rank, job.size, job.local_size, total, job.host]
os.write(1, f"found {json.dumps(found)}\n".encode())
