"""The driver as the job's one launcher: it serves the store, and runs the workers of the record.

To the record, each bundle is a host with one slot, because Ray may move it to another node.
"""

import logging
import math
import os
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass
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
    JobRecord,
    Offer,
    RecordStore,
    WorkerEntry,
    WorkerStatus,
)
from kungfu.cluster.stores import StoreServer, open_store
from kungfu.collective import PeerLostError
from kungfu.native import KungFuError
from kungfu.ray._actors import Actors, Call

logger = logging.getLogger("kungfu")

_TURN_SECONDS = 0.05
# How long the worker at fault has to end after its victims.
_BLAME_SECONDS = 3.0
# These describe the driver's own host, or its place in another job.
_NOT_FORWARDED = {"HOST", "CUDA_VISIBLE_DEVICES", "CONFIG_SERVER", "ELASTIC_MODE"}


class WorkerError(KungFuError):
    """A worker raised, or its actor was lost. `__cause__` is its exception, or Ray's."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


@dataclass(frozen=True)
class Request:
    call: Call
    size: int
    min_size: int
    bundle: dict[str, float]
    placement: str
    env: dict[str, str]
    max_replacements: int
    start_timeout: float
    timeout: float


def drive(request: Request) -> list[Any]:
    if not ray.is_initialized():
        raise KungFuError("Call ray.init() before kungfu.ray.run().")
    if ray.util.client.ray.is_connected():
        raise KungFuError(
            "The workers must reach the driver, which a ray:// client hides. "
            "Run the script on the cluster, for example with `ray job submit`."
        )
    job_id, secret = f"ray-{secrets.token_hex(4)}", secrets.token_hex(32).encode()
    with ExitStack() as stack:
        actors = Actors(request.call, request.size, request.bundle, request.placement)
        thread = LoopThread()
        stack.callback(thread.stop)
        server = StoreServer(ray.util.get_node_ip_address(), 0, job_id=job_id, secret=secret)
        stack.callback(lambda: thread.run(server.close()))
        stack.callback(actors.close)
        thread.run(server.start())
        store = stack.enter_context(
            open_store(server.url, job_id=job_id, secret=secret, timeout=request.start_timeout)
        )
        actors.wait_for_room(request.start_timeout)
        return _Driver(request, actors, RecordStore(store), (job_id, secret, server.url)).run()


class _Driver:
    def __init__(
        self,
        request: Request,
        actors: Actors,
        registry: RecordStore,
        meeting: tuple[str, bytes, str],
    ) -> None:
        self._request, self._actors, self._registry = request, actors, registry
        self._meeting = meeting
        self._nodes = actors.nodes()
        # The ranks of one node are neighbours.
        order = sorted(range(request.size), key=lambda index: self._nodes.index(self._nodes[index]))
        self._bundles = {f"bundle-{index}": index for index in order}
        policy = JobPolicy(
            request.min_size, request.size, replace=True, join_timeout=request.start_timeout
        )
        offer = Offer("ray", [HostOffer(name, 1) for name in self._bundles])
        self._record = registry.open(policy, request.size, offer)
        self._started: dict[int, WorkerEntry] = {}
        self._last_ranks: dict[int, int] = {}
        self._results: dict[int, Any] = {}
        self._losses = 0
        self._victim: WorkerError | None = None
        self._blame_deadline = math.inf

    def run(self) -> list[Any]:
        deadline = time.monotonic() + self._request.timeout
        while self._record.outcome is None:
            if self._victim is None:
                self._reconcile()
            elif time.monotonic() > self._blame_deadline:
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job reached its timeout of {self._request.timeout:g} s.")
            end = self._actors.next_end(_TURN_SECONDS)
            self._apply()
            if end is not None:
                self._apply(self._judge(*end))
        if self._victim is not None:
            raise self._victim
        if (outcome := self._record.outcome) and outcome.status:
            raise WorkerError(f"The job failed: {outcome.reason}.")
        return [self._results[each] for each in self._record.members if each in self._results]

    def _apply(self, *events: Event) -> None:
        before = self._record
        self._last_ranks |= {worker: rank for rank, worker in enumerate(before.members)}
        self._record = self._registry.apply(*events)
        for line in self._record.log_since(before.serial):
            logger.info("%s", line.text)

    def _reconcile(self) -> None:
        for worker in list(self._record.workers.values()):
            if worker.should_run and worker.id not in self._started:
                self._start(self._record, worker)
            elif worker.status is WorkerStatus.DISMISSED and worker.id in self._actors:
                self._actors.kill(worker.id)
            elif worker.status is WorkerStatus.DISMISSED and worker.id not in self._started:
                self._apply(Exited(worker.id, 0))

    def _start(self, record: JobRecord, worker: WorkerEntry) -> None:
        if worker.is_joiner:
            self._nodes = self._actors.nodes()
        bundle = self._bundles[worker.host]
        beside = [index for index, node in enumerate(self._nodes) if node == self._nodes[bundle]]
        rank, size = record.expected_place(worker)
        job_id, secret, url = self._meeting
        local_size = min(len(beside), size)
        local_rank = min(beside.index(bundle), local_size - 1)
        job = Job(rank, size, "", 0, job_id, secret, url, 0, local_rank, local_size)
        own = {*job.to_environ(), *(f"KUNGFU_{name}" for name in _NOT_FORWARDED)}
        forwarded = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("KUNGFU_") and name not in own
        }
        environ = forwarded | self._request.env | RecordStore.worker_environ(record, worker)
        self._started[worker.id] = worker
        self._actors.start(worker.id, bundle, job, environ)

    def _judge(self, worker: int, result: Any, error: BaseException | None) -> Exited:
        """Raises if this end fails the job."""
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
        is_overcome = status is WorkerStatus.DISMISSED and self._record.last_failure is None
        was_dismissed = rank < 0 or status is WorkerStatus.DETACHED or is_overcome
        if self._record.phase % 2:
            self._losses += 1
            if self._losses > self._request.max_replacements:
                limit = f"max_replacements={self._request.max_replacements}"
                raise WorkerError(f"{name} was lost, beyond {limit}: {error}", rank) from error
            logger.warning("%s was lost, and will be replaced.", name)
        elif not was_dismissed:
            raise WorkerError(f"{name} was lost outside kf.elastic.run: {error}", rank) from error
        return Exited(worker, 1, "was lost with its actor")
