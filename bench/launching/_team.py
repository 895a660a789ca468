"""Copies of kungfu-bench that run together: one on each host, or one as each task of `srun`.

Each starts its own part of every job. The first, the leader, alone gives commands and reports.
They meet as a KungFu job of their own, which carries only what the others need to start.
"""

import os
import secrets
import socket
from collections import Counter
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any, Self, TypeVar

import kungfu as kf
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.hosts import PlacedHost
from kungfu.cli.job import DEFAULT_PORT
from kungfu.cluster.environment import Job
from kungfu.transport import join_address
from kungfu.transport.addresses import family_of, try_resolve

T = TypeVar("T")

# Left over from another launcher, they would say who a process is.
_OUTER_VARIABLES = dict.fromkeys(("KUNGFU_INIT_CLUSTER_VERSION", "KUNGFU_JOINED_AS"), "")


@dataclass(frozen=True)
class Team:
    is_leader: bool
    address: str  # at which the other hosts reach this one
    own_host: str = ""  # its name in the list, if this copy starts all of that host's ranks
    job: Job | None = None  # or the place of the one rank that it starts

    @classmethod
    def of_hosts(cls, hosts: list[PlacedHost], options: LaunchOptions) -> Self:
        """Meets the copies that -self or -nic has started on the other hosts."""
        rank, own = next((rank, host) for rank, host in enumerate(hosts) if host.is_ours)
        first = hosts[0].addresses[0] if hosts[0].addresses else hosts[0].host.name
        variables = _OUTER_VARIABLES | {
            "KUNGFU_RANK": str(rank),
            "KUNGFU_SIZE": str(len(hosts)),
            "KUNGFU_SELF_SPEC": join_address(own.addresses[0], 0),
            "KUNGFU_RENDEZVOUS": f"tcp://{join_address(first, options.port or DEFAULT_PORT)}",
            "KUNGFU_JOB_ID": "kungfu-bench",
            "KUNGFU_JOIN_TIMEOUT": f"{options.start_timeout or 1e9:.9f}",
        }
        if options.secret_file:
            variables |= {"KUNGFU_JOB_SECRET": "", "KUNGFU_JOB_SECRET_FILE": options.secret_file}
        before = dict(os.environ)
        os.environ.update(variables)
        kf.init()
        os.environ.clear()
        os.environ.update(before)
        return cls(rank == 0, own.addresses[0], own.host.name)

    @classmethod
    def of_tasks(cls, job: Job) -> tuple[Self, Counter[str]]:
        """Meets the other tasks. Returns each host's number of them too."""
        addresses = kf.all_gather_object(address := try_resolve(job.host)[0])
        hosts = Counter(addresses)
        # Ranks are numbered host by host, as kungfu-run does, however the tasks were dealt out.
        local_rank = addresses[: job.rank].count(address)
        rank = list(hosts.elements()).index(address) + local_rank
        if not job.secret and (job.rendezvous or "").startswith("torch:"):
            # Hosts under torchrun need have no secret in common, and its store is no more private.
            job = replace(job, secret=kf.broadcast_object(secrets.token_hex(16).encode()))
        place = replace(job, rank=rank, port=0, local_rank=local_rank, local_size=hosts[address])
        return cls(rank == 0, address, job=place), hosts

    def share(self, value: T) -> T:
        """The leader's `value`. Every copy must call it."""
        shared: T = kf.broadcast_object(value)
        return shared

    def follow(self, exits: list[int], timeout: float) -> list[Any]:
        """Waits for some of these processes to end, as long as the leader answers."""
        while not (ended := wait(exits, timeout)):
            kf.ping(0, timeout=timeout)
        return ended

    def choose_ports(self) -> tuple[str, int, int]:
        """The leader's address, and two ports that are free there."""
        place: dict[str, Any] = {"address": (self.address, 0), "family": family_of(self.address)}
        with socket.create_server(**place) as first, socket.create_server(**place) as second:
            chosen = self.address, first.getsockname()[1], second.getsockname()[1]
        return self.share(chosen)

    def rank_variables(self) -> dict[str, str]:
        """Makes a process this task's rank in a new job, for KungFu and for PyTorch."""
        assert self.job
        leader, port, master_port = self.choose_ports()
        store = f"tcp://{join_address(leader, port)}"
        job = replace(self.job, job_id=f"kungfu-bench-{port}", rendezvous=store)
        of_torch = {
            "RANK": str(job.rank),
            "WORLD_SIZE": str(job.size),
            "MASTER_ADDR": leader,
            "MASTER_PORT": str(master_port),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        return job.to_environ() | _OUTER_VARIABLES | of_torch
