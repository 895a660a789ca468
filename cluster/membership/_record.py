"""The membership record, and its form in the store."""

import json
import zlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from kungfu.cluster._errors import StoreError

_FORMAT = 4
# An elastic job's record lists every worker, and must fit in one value of the store.
MAX_ELASTIC_WORKERS = 2048
_LOG_LINES_KEPT = 32
_FAILURES_BEFORE_PAUSE = 3
# Host names repeat, so the record of a job with thousands of hosts shrinks to a fraction.
_COMPRESS_FROM_BYTES = 16 << 10
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error)


class WorkerStatus(StrEnum):
    """Where a worker is in its life. The package's docstring draws the order."""

    QUEUED = "queued"
    STARTING = "starting"
    READY = "ready"
    MEMBER = "member"
    DETACHED = "detached"
    DISMISSED = "dismissed"


class JobPolicy(NamedTuple):
    """What stays the same for a whole job. Durations are in seconds."""

    min_size: int = 1
    max_size: int = MAX_ELASTIC_WORKERS
    # A fixed job runs a rank in each slot of `host_order`, and fails at its first loss.
    is_fixed: bool = False
    # Whether a lost worker is replaced. If not, the job's size drops by one.
    replace: bool = False
    # Whether a planned change ends every worker and starts new ones.
    reload: bool = False
    # How often the job starts over when every holder of its state is lost.
    restarts: int = 0
    # The first workers fill these hosts first, whichever launcher was the quickest to offer.
    host_order: tuple[str, ...] = ()
    # How long a joiner may take to get ready, and a job may wait below `min_size`.
    join_timeout: float = 300.0
    heartbeat_timeout: float = 10.0
    # The first pause of a host that keeps failing. Each further failure doubles it.
    cooldown: float = 10.0
    longest_cooldown: float = 300.0

    @property
    def lease(self) -> float:
        """How long after reading the record a member may still commit."""
        return self.heartbeat_timeout / 2

    def pause_after(self, failures: int) -> float:
        """How long a host gets no new workers after this many failures in a row."""
        excess = failures - _FAILURES_BEFORE_PAUSE
        return min(self.cooldown * 2.0 ** min(excess, 20), self.longest_cooldown) * (excess >= 0)


@dataclass
class HostOffer:
    """A host on which a launcher is ready to start workers."""

    name: str
    slots: int
    first_port: int = 10000
    # Where its workers listen, and a port that is kept free there for `torch.distributed`.
    address: str = ""
    free_port: int = 0
    # In a fixed job, the value of `JobRecord.restarts` for which it was made ready.
    restarts: int = 0


class Outcome(NamedTuple):
    """An exit status, and its reason."""

    status: int
    reason: str


class ErrorReport(NamedTuple):
    """What a worker raised."""

    # Its type and place, by which the same error is known on another worker.
    origin: str
    text: str
    # Whether the job fails at once, where it would go on without the worker.
    is_fatal: bool = False


class LogLine(NamedTuple):
    """The reason for a change, which launchers show."""

    serial: int
    text: str
    is_warning: bool
    lost_worker: int | None = None  # The id of the worker whose loss it tells of.


class CheckpointEntry(NamedTuple):
    """Which checkpoint a member has seen, and where."""

    # -1 for an empty folder.
    number: int
    host: str
    folder: str


@dataclass
class HostEntry(HostOffer):
    """A `HostOffer` and its launcher. In an elastic job, two may offer the same name."""

    launcher: str = ""
    is_draining: bool = False


@dataclass
class HostHealth:
    """A host's recent failures, and until when it gets no new workers."""

    failures: int = 0
    last_failure: float = 0.0
    cool_until: float = 0.0


@dataclass
class WorkerEntry:
    """One worker. `host` and `port` name it in a KungFu config, even if it binds no such port."""

    id: int
    launcher: str
    host: str
    slot: int
    port: int
    status: WorkerStatus
    # The request that it answers, and when it was told to start.
    request: int = 0
    started: float = 0.0
    holds_state: bool = False
    is_leaving: bool = False
    # The call of `kf.elastic.run` at which a joiner waits, as in `JobRecord.phase`. 0 means any.
    phase: int = 0
    error: ErrorReport | None = None

    def __str__(self) -> str:
        return f"worker {self.id} on {self.host}"

    @property
    def is_joiner(self) -> bool:
        return self.status in (WorkerStatus.QUEUED, WorkerStatus.STARTING, WorkerStatus.READY)

    @property
    def should_run(self) -> bool:
        """Whether its launcher starts it, if it has not already."""
        return self.status in (WorkerStatus.STARTING, WorkerStatus.READY, WorkerStatus.MEMBER)


@dataclass
class JobRecord:
    """The state of one run of a job."""

    # Tells this run from earlier ones with the same job id.
    token: str
    policy: JobPolicy
    # The size that was asked for, and the (host, port) of each worker if those were given too.
    size: int
    endpoints: list[tuple[str, int]] | None = None
    # What its launchers must have in common, as the first of them put it.
    shared_settings: dict[str, str] = field(default_factory=dict)
    # The size before losses lowered it, at which the job starts over.
    full_size: int = 0
    # Counts every change, so that of two records the newer is known.
    serial: int = 0
    version: int = -1
    # Ids in rank order. One that is missing from `workers` has finished.
    members: list[int] = field(default_factory=list)
    # The newest version that ended in a failure.
    last_failed_version: int = -1
    workers: dict[int, WorkerEntry] = field(default_factory=dict)
    hosts: list[HostEntry] = field(default_factory=list)
    health: dict[str, HostHealth] = field(default_factory=dict)
    next_id: int = 0
    request: int = 0
    # Goes up as the members enter and leave `kf.elastic.run`, so it is odd inside.
    phase: int = 0
    # The members change with no `State`, as KungFu's scripts do.
    is_stateless: bool = False
    # Each holds a part of the state, so a member leaves only at a commit, having handed that on.
    is_sharded: bool = False
    # What the last `Committed` or `Restart` passed on to new workers.
    progress: int = 0
    restarts: int = 0
    # A member has finished, so the job takes no more workers.
    is_closing: bool = False
    # Since when it has had fewer members than it needs.
    short_since: float | None = None
    last_failure: Outcome | None = None
    # The origins of the latest errors that ended a member, each with the first one's host.
    errors: dict[str, str] = field(default_factory=dict)
    # Why the members must not go on, although some hold the state.
    fatal_failure: Outcome | None = None
    # For each State that trains with a folder, the newest checkpoint that a member has seen.
    checkpoints: dict[str, CheckpointEntry] = field(default_factory=dict)
    # The last members, who have left but stay until one has written a checkpoint. The first tries.
    savers: list[int] = field(default_factory=list)
    # In a fixed job, the status of each rank that has ended by itself, and the first to fail.
    exits: dict[int, int] = field(default_factory=dict)
    first_failed: int | None = None
    outcome: Outcome | None = None
    log: list[LogLine] = field(default_factory=list)

    @property
    def live_members(self) -> list[WorkerEntry]:
        """The members that have not finished, in rank order."""
        found = (self.workers.get(member) for member in self.members)
        return [worker for worker in found if worker and worker.status is WorkerStatus.MEMBER]

    @property
    def joiners(self) -> list[WorkerEntry]:
        return [worker for worker in self.workers.values() if worker.is_joiner]

    @property
    def staying(self) -> list[WorkerEntry]:
        """The members and then the joiners, less those that should leave."""
        return [worker for worker in (*self.live_members, *self.joiners) if not worker.is_leaving]

    @property
    def was_stopped(self) -> bool:
        """Whether every worker was asked to leave."""
        return self.endpoints == []

    @property
    def has_finished(self) -> bool:
        """Whether the job has ended well, and not because its last workers had to leave."""
        is_whole = bool(self.policy.is_fixed or self.members or self.was_stopped)
        return is_whole and self.outcome is not None and self.outcome.status == 0

    @property
    def ready_joiners(self) -> list[WorkerEntry]:
        """The joiners whose whole request is ready, at the place in the script where the job is."""
        late = {
            joiner.request
            for joiner in self.joiners
            if joiner.status is not WorkerStatus.READY or joiner.phase not in (0, self.phase)
        }
        return [joiner for joiner in self.joiners if joiner.request not in late]

    @property
    def has_planned_change(self) -> bool:
        """Whether a `Committed` would change the members."""
        return bool(self.ready_joiners) or any(worker.is_leaving for worker in self.live_members)

    @property
    def slots(self) -> int:
        return sum(host.slots for host in self.hosts if not host.is_draining)

    @property
    def launchers(self) -> list[str]:
        return list(dict.fromkeys(host.launcher for host in self.hosts))

    @property
    def has_begun(self) -> bool:
        """Whether the job is past waiting for the hosts of its first workers."""
        if self.policy.is_fixed:
            return self.version >= 0
        return bool(self.next_id) or not self.size or self.endpoints is not None

    @property
    def missing_hosts(self) -> list[str]:
        """The hosts that a fixed job waits for, before it starts or starts again."""
        ready = {host.name for host in self.hosts if host.restarts == self.restarts}
        return [name for name in self.policy.host_order if name not in ready]

    @property
    def is_running(self) -> bool:
        """Whether a fixed job's ranks should run. Its version counts its starts."""
        return self.version == self.restarts and self.outcome is None

    def all_workers(self) -> list[WorkerEntry]:
        """Those in `workers`, or the ranks of a fixed job, which follow from its hosts.

        Listing those would slow every write, and the largest jobs would not fit in one value.
        """
        if not (self.policy.is_fixed and self.is_running):
            return list(self.workers.values())
        slots = ((host, slot) for host in self.hosts for slot in range(host.slots))
        return [
            WorkerEntry(rank, h.launcher, h.name, slot, h.first_port + slot, WorkerStatus.MEMBER)
            for rank, (h, slot) in enumerate(slots)
        ]

    def host_of(self, worker: WorkerEntry) -> HostEntry | None:
        key = worker.launcher, worker.host
        return next((host for host in self.hosts if (host.launcher, host.name) == key), None)

    def expected_place(self, worker: WorkerEntry) -> tuple[int, int]:
        """A member's rank and size, or those that a joiner will have if nothing else changes."""
        if self.policy.is_fixed:
            return worker.id, self.size
        ids = self.members if worker.id in self.members else [each.id for each in self.staying]
        return ids.index(worker.id) if worker.id in ids else -1, len(ids)

    def log_since(self, serial: int) -> list[LogLine]:
        return [line for line in self.log if line.serial > serial]

    def note(self, text: str, *, is_warning: bool = False, lost_worker: int | None = None) -> None:
        """Logs the reason for the change that is being made."""
        line = LogLine(self.serial + 1, text, is_warning, lost_worker)
        self.log = [*self.log[1 - _LOG_LINES_KEPT :], line]

    def warn(self, text: str) -> None:
        self.note(text, is_warning=True)

    def encode(self, *, compress: bool = True) -> bytes:
        tables = {
            "workers": [[*vars(worker).values()] for worker in self.workers.values()],
            "hosts": [[*vars(host).values()] for host in self.hosts],
            "exits": [[*self.exits], [*self.exits.values()]],
            "health": {name: [*vars(health).values()] for name, health in self.health.items()},
        }
        text = json.dumps([_FORMAT, vars(self) | tables], separators=(",", ":")).encode()
        return zlib.compress(text, 1) if compress and len(text) > _COMPRESS_FROM_BYTES else text

    @classmethod
    def decode(cls, raw: bytes) -> "JobRecord":
        try:
            written_as, values = _parse(raw)
            if written_as != _FORMAT:
                raise ValueError(f"it has format {written_as}, not {_FORMAT}")
            record, policy = cls(**values), JobPolicy(*values["policy"])
            record.policy = policy._replace(host_order=tuple(policy.host_order))
            record.workers = {row[0]: WorkerEntry(*row) for row in values["workers"]}
            for worker in record.workers.values():
                worker.status = WorkerStatus(worker.status)
                worker.error = worker.error and ErrorReport(*worker.error)
            record.checkpoints = {k: CheckpointEntry(*row) for k, row in record.checkpoints.items()}
            record.hosts = [HostEntry(*row) for row in values["hosts"]]
            record.health = {name: HostHealth(*row) for name, row in values["health"].items()}
            record.endpoints = record.endpoints and [(h, port) for h, port in record.endpoints]
            record.log = [LogLine(*row) for row in record.log]
            record.exits = dict(zip(*values["exits"], strict=True))
            record.last_failure = record.last_failure and Outcome(*record.last_failure)
            record.fatal_failure = record.fatal_failure and Outcome(*record.fatal_failure)
            record.outcome = record.outcome and Outcome(*record.outcome)
        except _UNREADABLE as error:
            raise StoreError(
                f"The job's membership record cannot be read: {error}. "
                "Every host needs the same version of KungFu. If no job runs, use another -job-id."
            ) from error
        return record


def has_ended(raw: bytes) -> bool:
    """Whether a stored record is a finished job's, whichever version of KungFu wrote it."""
    try:
        return bool(_parse(raw)[1]["outcome"])
    except _UNREADABLE:
        return False


def _parse(raw: bytes) -> Any:
    return json.loads(raw if raw.startswith(b"[") else zlib.decompress(raw))
