"""Who a process is in its job, and how the launcher tells it."""

import math
import os
from dataclasses import dataclass

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.stores._url import hide_password
from kungfu.transport import join_address

OUR_LAUNCHER = "kungfu-run"
# For a store whose address tells jobs apart. Never for one that jobs share.
UNNAMED_JOB = "default"


@dataclass(frozen=True, repr=False)
class Job:
    """A process's place in its job, and how it finds the others.

    `host` is the address to bind and advertise, and port 0 means any free one.
    `launch` is another launcher's own name for this run. It tells apart two runs that were
    given one `job_id`. An empty `secret` means that none was given: see `Rendezvous.find_secret`.
    """

    rank: int
    size: int
    host: str
    port: int
    job_id: str
    secret: bytes
    rendezvous: str | None
    version: int = 0
    local_rank: int | None = None
    local_size: int | None = None
    launcher: str = OUR_LAUNCHER
    launch: str = ""

    def __repr__(self) -> str:
        shown = vars(self) | {"rendezvous": self.rendezvous and hide_password(self.rendezvous)}
        del shown["secret"]
        return f"Job({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def to_environ(self) -> dict[str, str]:
        """The variables from which `discover_job` rebuilds this job.

        What is unknown is set to the empty string, which hides any inherited value.
        """
        if b"\0" in self.secret:
            raise ConfigurationError(
                "The job secret holds a zero byte, which a variable cannot carry. "
                "Use text, such as secrets.token_hex().encode()."
            )
        values = {
            "KUNGFU_RANK": self.rank,
            "KUNGFU_SIZE": self.size,
            "KUNGFU_LOCAL_RANK": self.local_rank,
            "KUNGFU_LOCAL_SIZE": self.local_size,
            "KUNGFU_SELF_SPEC": join_address(self.host, self.port),
            "KUNGFU_JOB_ID": self.job_id,
            "KUNGFU_JOB_SECRET": os.fsdecode(self.secret),
            "KUNGFU_RENDEZVOUS": self.rendezvous,
            "KUNGFU_INIT_CLUSTER_VERSION": self.version,
            # An elastic launcher sets it afterwards.
            "KUNGFU_WORKER_ID": None,
        }
        return {name: "" if value is None else str(value) for name, value in values.items()}


def threads_for(slots: int, cpus: int, quota: float | None) -> int:
    """Left alone, every worker's OpenMP would start a thread for each CPU of the host."""
    return max(1, min(cpus, math.ceil(quota or cpus)) // slots)
