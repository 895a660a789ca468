"""The membership record, and its form in the store."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kungfu.cluster._errors import StoreError

_FORMAT = 2
# The record must fit in one value of the store.
MAX_ELASTIC_WORKERS = 2048
_NEWS_KEPT = 32


class WorkerStatus(StrEnum):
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
    # Whether a lost worker is replaced. If not, the job's size drops by one.
    replace: bool = False
    # Whether a planned change ends every worker and starts new ones.
    reload: bool = False
    # How often the job starts over when every holder of its state is lost.
    restarts: int = 0
    # The first workers fill these hosts first, whichever agent was the quickest to offer.
    host_order: tuple[str, ...] = ()
    # How long a joiner may take to get ready, and a job may wait below `min_size`.
    join_timeout: float = 300.0
    beat_timeout: float = 10.0
    # The first pause of a host that keeps failing. Each further failure doubles it.
    cooldown: float = 10.0
    longest_cooldown: float = 300.0

    @property
    def lease(self) -> float:
        return self.beat_timeout / 2


class HostOffer(NamedTuple):
    name: str
    slots: int
    first_port: int = 10000


class Outcome(NamedTuple):
    status: int
    reason: str


class ErrorReport(NamedTuple):
    """What a worker raised."""

    # Its type and place, by which the same error is known on another worker.
    origin: str
    text: str
    # Whether the job fails at once, where it would go on without the worker.
    is_fatal: bool = False


class CheckpointEntry(NamedTuple):
    # -1 for an empty folder.
    number: int
    host: str
    folder: str


@dataclass
class HostEntry:
    """A host as one agent offers it. Two agents may offer the same name."""

    agent: str
    name: str
    slots: int
    first_port: int
    is_draining: bool = False


@dataclass
class HostHealth:
    failures: int = 0
    last_failure: float = 0.0
    cool_until: float = 0.0


@dataclass
class WorkerEntry:
    """`host` and `port` name it in a KungFu config, whether or not it binds that port."""

    id: int
    agent: str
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
        """Whether its agent starts it, if it has not already."""
        return self.status in (WorkerStatus.STARTING, WorkerStatus.READY, WorkerStatus.MEMBER)


@dataclass
class JobRecord:
    # Tells this run from earlier ones with the same job id.
    token: str
    policy: JobPolicy
    # The size that was asked for, and the (host, port) of each worker if those were given too.
    size: int
    places: list[tuple[str, int]] | None = None
    # The size before losses lowered it, at which the job starts over.
    full_size: int = 0
    # Counts every change, so that of two records the newer is known.
    serial: int = 0
    version: int = -1
    # Ids in rank order. One that is missing from `workers` has finished.
    members: list[int] = field(default_factory=list)
    # The newest version that ended in a failure.
    broken: int = -1
    workers: dict[int, WorkerEntry] = field(default_factory=dict)
    sites: list[HostEntry] = field(default_factory=list)
    health: dict[str, HostHealth] = field(default_factory=dict)
    next_id: int = 0
    request: int = 0
    # Goes up as the members enter and leave `kf.elastic.run`, so it is odd inside.
    phase: int = 0
    # The members change with no `State`, as KungFu's scripts do.
    is_plain: bool = False
    # What the last `Commit` passed on to reloaded workers.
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
    outcome: Outcome | None = None
    # The latest reasons for changes, each with the serial of its change.
    news: list[tuple[int, str]] = field(default_factory=list)

    @property
    def ranked(self) -> list[WorkerEntry]:
        """The members that have not finished, in rank order."""
        found = (self.workers.get(member) for member in self.members)
        return [worker for worker in found if worker and worker.status is WorkerStatus.MEMBER]

    @property
    def joiners(self) -> list[WorkerEntry]:
        return [worker for worker in self.workers.values() if worker.is_joiner]

    @property
    def entrants(self) -> list[WorkerEntry]:
        """The joiners whose whole request is ready, at the place in the script where the job is."""
        late = {
            joiner.request
            for joiner in self.joiners
            if joiner.status is not WorkerStatus.READY or joiner.phase not in (0, self.phase)
        }
        return [joiner for joiner in self.joiners if joiner.request not in late]

    @property
    def has_plan(self) -> bool:
        """Whether a `Commit` would change the members."""
        return bool(self.entrants) or any(worker.is_leaving for worker in self.ranked)

    @property
    def slots(self) -> int:
        return sum(site.slots for site in self.sites if not site.is_draining)

    @property
    def agents(self) -> list[str]:
        return list(dict.fromkeys(site.agent for site in self.sites))

    def site_of(self, worker: WorkerEntry) -> HostEntry | None:
        key = worker.agent, worker.host
        return next((site for site in self.sites if (site.agent, site.name) == key), None)

    def expected_place(self, worker: WorkerEntry) -> tuple[int, int]:
        """A member's rank and size, or those that a joiner will have if nothing else changes."""
        ids = self.members
        if worker.id not in ids:
            ids = [each.id for each in (*self.ranked, *self.joiners) if not each.is_leaving]
        return ids.index(worker.id) if worker.id in ids else -1, len(ids)

    def news_since(self, serial: int) -> list[str]:
        return [text for when, text in self.news if when > serial]

    def say(self, reason: str) -> None:
        self.news = [*self.news[1 - _NEWS_KEPT :], (self.serial + 1, reason)]

    def encode(self) -> bytes:
        tables = {
            "workers": [[*vars(worker).values()] for worker in self.workers.values()],
            "sites": [[*vars(site).values()] for site in self.sites],
            "health": {name: [*vars(health).values()] for name, health in self.health.items()},
        }
        return json.dumps([_FORMAT, vars(self) | tables], separators=(",", ":")).encode()

    @classmethod
    def decode(cls, raw: bytes) -> "JobRecord":
        try:
            written_as, values = json.loads(raw)
            if written_as != _FORMAT:
                raise ValueError(f"it has format {written_as}, not {_FORMAT}")
            record, policy = cls(**values), JobPolicy(*values["policy"])
            record.policy = policy._replace(host_order=tuple(policy.host_order))
            record.workers = {row[0]: WorkerEntry(*row) for row in values["workers"]}
            for worker in record.workers.values():
                worker.status = WorkerStatus(worker.status)
                worker.error = worker.error and ErrorReport(*worker.error)
            record.checkpoints = {
                key: CheckpointEntry(*row) for key, row in record.checkpoints.items()
            }
            record.sites = [HostEntry(*row) for row in values["sites"]]
            record.health = {name: HostHealth(*row) for name, row in values["health"].items()}
            record.places = record.places and [(host, port) for host, port in record.places]
            record.news = [(serial, text) for serial, text in record.news]
            record.last_failure = record.last_failure and Outcome(*record.last_failure)
            record.fatal_failure = record.fatal_failure and Outcome(*record.fatal_failure)
            record.outcome = record.outcome and Outcome(*record.outcome)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise StoreError(
                f"The job's membership record cannot be read: {error}. "
                "Every host needs the same version of KungFu."
            ) from error
        return record
