"""Runs a job on Ray as its one launcher: serves the store, and runs the workers of the record.

To the record, each bundle is a host with one slot, because Ray may move it to another node.
"""

import logging
import math
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import ray

from kungfu._core import LoopThread
from kungfu._core.membership import DroppedError
from kungfu.cluster.environment import Job
from kungfu.cluster.membership import (
    Event,
    Exited,
    HostOffer,
    JobPolicy,
    Offer,
    RecordStore,
    WorkerEntry,
    WorkerStatus,
)
from kungfu.cluster.stores import StoreServer, open_store
from kungfu.collective import PeerLostError
from kungfu.native import KungFuError
from kungfu.ray._actors import Actors

logger = logging.getLogger("kungfu")

_POLL_SECONDS = 0.05
# How long the worker at fault has to end after its victims.
_BLAME_SECONDS = 3.0
# These describe the driver's own host, or its place in another job.
_NOT_FORWARDED = {"HOST", "CUDA_VISIBLE_DEVICES", "CONFIG_SERVER", "ELASTIC_MODE"}


class WorkerError(KungFuError):
    """A worker raised, or its actor was lost. `__cause__` is its exception, or Ray's."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


def check_connection() -> None:
    if not ray.is_initialized():
        raise KungFuError("Call ray.init() before kungfu.ray.run().")
    if ray.util.client.ray.is_connected():
        raise KungFuError(
            "The workers must reach the driver, which a ray:// client hides. "
            "Run the script on the cluster, for example with `ray job submit`."
        )


@contextmanager
def serve_store(timeout: float) -> Iterator[tuple[Job, RecordStore]]:
    """Serves a new job's store. Yields the job, with no place in it filled in, and its record."""
    job_id, secret = f"ray-{secrets.token_hex(4)}", secrets.token_hex(32).encode()
    server = StoreServer(ray.util.get_node_ip_address(), 0, job_id=job_id, secret=secret)
    with ExitStack() as stack:
        thread = LoopThread("kungfu-store")
        stack.callback(thread.stop)
        stack.callback(lambda: thread.run(server.close()))
        thread.run(server.start())
        with open_store(server.url, job_id=job_id, secret=secret, timeout=timeout) as store:
            yield Job(0, 1, "", 0, job_id, secret, server.url), RecordStore(store)


class RayDriver:
    """Starts and ends actors as the record says, and reports their exits to it."""

    def __init__(
        self, job: Job, records: RecordStore, policy: JobPolicy, actors: Actors, env: dict[str, str]
    ) -> None:
        self._job, self._records, self._actors, self._env = job, records, actors, env
        self._nodes = nodes = actors.nodes()
        # The ranks of one node are neighbours.
        order = sorted(range(len(nodes)), key=lambda index: nodes.index(nodes[index]))
        self._bundles = {f"bundle-{index}": index for index in order}
        offer = Offer("ray", [HostOffer(name, 1) for name in self._bundles])
        self._record = records.open(policy, len(nodes), offer)
        self._started: set[int] = set()
        self._last_ranks: dict[int, int] = {}
        self._results: dict[int, Any] = {}
        self._losses = 0
        self._victim: WorkerError | None = None
        self._blame_deadline = math.inf

    def run(self, timeout: float, max_replacements: int) -> list[Any]:
        deadline = time.monotonic() + timeout
        while self._record.outcome is None:
            if self._victim is None:
                self._reconcile()
            elif time.monotonic() > self._blame_deadline:
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job reached its timeout of {timeout:g} s.")
            end = self._actors.next_end(_POLL_SECONDS)
            self._apply()
            if end is not None:
                self._apply(self._exit_event(*end, max_replacements))
        if self._victim is not None:
            raise self._victim
        if (outcome := self._record.outcome) and outcome.status:
            raise WorkerError(f"The job failed: {outcome.reason}.")
        return [self._results[each] for each in self._record.members if each in self._results]

    def _apply(self, *events: Event) -> None:
        before = self._record
        self._last_ranks |= {worker: rank for rank, worker in enumerate(before.members)}
        self._record = self._records.apply(*events)
        for line in self._record.log_since(before.serial):
            logger.info("%s", line.text)

    def _reconcile(self) -> None:
        for worker in list(self._record.workers.values()):
            if worker.should_run and worker.id not in self._started:
                self._start(worker)
            elif worker.status is WorkerStatus.DISMISSED and worker.id in self._actors:
                self._actors.kill(worker.id)
            elif worker.status is WorkerStatus.DISMISSED and worker.id not in self._started:
                self._apply(Exited(worker.id, 0))

    def _start(self, worker: WorkerEntry) -> None:
        if worker.is_joiner:
            self._nodes = self._actors.nodes()
        bundle = self._bundles[worker.host]
        beside = [index for index, node in enumerate(self._nodes) if node == self._nodes[bundle]]
        rank, size = self._record.expected_place(worker)
        local_size = min(len(beside), size)
        local_rank = min(beside.index(bundle), local_size - 1)
        job = replace(self._job, rank=rank, size=size, local_rank=local_rank, local_size=local_size)
        own = {*job.to_environ(), *(f"KUNGFU_{name}" for name in _NOT_FORWARDED)}
        forwarded = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("KUNGFU_") and name not in own
        }
        environ = forwarded | self._env | RecordStore.worker_environ(self._record, worker)
        self._started.add(worker.id)
        self._actors.start(worker.id, bundle, job, environ)

    def _exit_event(
        self, worker: int, result: Any, error: BaseException | None, max_replacements: int
    ) -> Exited:
        """The event for a worker that has ended. Raises if that fails the job."""
        if error is None:
            self._results[worker] = result
            return Exited(worker, 0)
        rank = self._last_ranks.get(worker, -1)
        name = f"rank {rank}" if rank >= 0 else "A replacement"
        if isinstance(error, ray.exceptions.RayTaskError) and not isinstance(
            error.cause, DroppedError
        ):
            kind = type(error.cause).__name__
            failure = WorkerError(f"{name} raised {kind}: {error.cause}\n\n{error}", rank)
            failure.__cause__ = error.cause
            if not isinstance(error.cause, PeerLostError):
                raise failure
            if self._victim is None:
                self._victim, self._blame_deadline = failure, time.monotonic() + _BLAME_SECONDS
            return Exited(worker, 1, "lost another")
        status = self._record.workers[worker].status
        # The others can recover from a loss, and finish, before Ray reports it.
        has_recovered = status is WorkerStatus.DISMISSED and self._record.last_failure is None
        was_dismissed = rank < 0 or status is WorkerStatus.DETACHED or has_recovered
        if self._record.phase % 2:
            self._losses += 1
            if self._losses > max_replacements:
                limit = f"max_replacements={max_replacements}"
                raise WorkerError(f"{name} was lost, beyond {limit}: {error}", rank) from error
            logger.warning("%s was lost, and will be replaced.", name)
        elif not was_dismissed:
            raise WorkerError(f"{name} was lost outside kf.elastic.run: {error}", rank) from error
        return Exited(worker, 1, "was lost with its actor")
