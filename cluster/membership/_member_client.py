"""One worker's use of the record. Calls block, and outlast an outage of the store for a while."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kungfu.cluster import ConfigurationError, RendezvousError, StoreError, StoreUnreachableError
from kungfu.cluster.environment import Job, Settings
from kungfu.cluster.membership._events import Event
from kungfu.cluster.membership._record import JobRecord, WorkerStatus
from kungfu.cluster.membership._record_store import RECORD_KEY, WORKER_VARIABLE, RecordStore
from kungfu.cluster.membership._watcher import RecordWatcher
from kungfu.cluster.stores import Store, best_effort, parse_store_url
from kungfu.cluster.stores._open import connect_once
from kungfu.cluster.stores._store import pause_before_retry
from kungfu.native.formatting import name_ranks
from kungfu.transport.timers import Deadline, StallTimer

logger = logging.getLogger("kungfu")

T = TypeVar("T")

_REQUEST_SECONDS = 5.0
_POLL_SECONDS = 0.25
# Shared stores are polled, and the members stand still until a joiner has seen its admission.
_EAGER_POLL_SECONDS = 0.02
# Enough for a member to write to our own store, unless it is busy or lost.
_TURN_SECONDS = 0.05


class MemberClient:
    """A worker's view of the record. `on_record` gets each newer one, on any thread."""

    record: JobRecord
    # The last that was read from the store, with its form there.
    _stored: tuple[JobRecord, bytes]

    def __init__(
        self, job: Job, settings: Settings, name: str, on_record: Callable[[JobRecord], None]
    ) -> None:
        self._token, _, number = name.partition("/")
        if not number.isdecimal() or job.rendezvous is None:
            raise ConfigurationError(
                f"{WORKER_VARIABLE} is {name!r}, but only an elastic launcher may set it, along "
                "with KUNGFU_RENDEZVOUS. Unset it, or start the job with kungfu-run -min-np."
            )
        self.id = int(number)
        self._job, self._settings, self._url = job, settings, parse_store_url(job.rendezvous)
        self._on_record = on_record
        self._lock = threading.Lock()
        self._serial = -1
        self._heard = 0.0
        # The others' entries of the last exchange, so that the next does not wake for them.
        self._entries: dict[str, bytes | None] = {}
        self._has_news = threading.Event()
        self._store = self._retrying(self._connect)
        self._registry = RecordStore(self._store, self._token)
        self.refresh()
        self._retrying(self._claim)
        self._watch = RecordWatcher(self._retrying(self._connect), self._note)

    def status(self, record: JobRecord) -> WorkerStatus:
        worker = record.workers.get(self.id)
        return WorkerStatus.DISMISSED if worker is None else worker.status

    def apply(self, *events: Event) -> JobRecord:
        self._note(self._retrying(lambda: self._registry.apply(*events, known=self._stored)))
        return self.record

    def await_version_after(self, version: int) -> None:
        """Gives another member a moment to end the version, where that beats a race to write.

        Each loser of a race decides twice. But shared stores are polled, so there all race at once.
        """
        deadline = Deadline(0 if self._store.persistent else _TURN_SECONDS)
        while self.record.version == version and self._has_news.wait(deadline.time_left):
            self._has_news.clear()

    def refresh(self) -> JobRecord:
        asked = time.monotonic()
        self._take(self._retrying(lambda: self._store.get(RECORD_KEY)))
        self._heard = asked
        return self.record

    def wait(self) -> JobRecord:
        """Returns once the record may have changed, and within a moment anyway."""
        # Our own store tells the watcher at once. If that hears nothing, a request raises why.
        if self._store.persistent or self._watch.silence > 4 * _POLL_SECONDS:
            self._wait({})
        else:
            self._has_news.wait(_POLL_SECONDS)
            self._has_news.clear()
        return self.record

    def hold_lease(self) -> None:
        """Rereads the record until our copy is newer than `JobPolicy.lease`."""
        while min(self._watch.silence, time.monotonic() - self._heard) > self.record.policy.lease:
            self.refresh()

    def exchange(self, record: JobRecord, attempt: int, address: str, timeout: float) -> list[str]:
        """The addresses of the members of `record`. `attempt` counts the version's earlier uses.

        Raises `RendezvousError` with the ranks that are late, or with none if the version is over.
        """
        stamp = [record.version, attempt]
        mine = json.dumps([os.getpid(), stamp, address]).encode()
        self._retrying(lambda: self._store.set(self._key(self.id), mine))
        ranks = {self._key(member): rank for rank, member in enumerate(record.members)}
        awaited = {key: self._entries.get(key) for key in ranks if key != self._key(self.id)}
        changed, self._entries, addresses = dict(awaited), {}, [address] * len(ranks)
        timer = StallTimer(timeout, self._settings.stall_warning)
        while True:
            for key, raw in changed.items():
                awaited[key] = raw
                if raw is not None and (entry := json.loads(raw))[1] == stamp:
                    addresses[ranks[key]] = entry[2]
                    self._entries[key] = awaited.pop(key)
            latest = self.record
            if latest.version != record.version or latest.outcome:
                raise RendezvousError(f"Version {record.version} ended before it had formed.")
            if not (missing := [ranks[key] for key in awaited]):
                return addresses
            if gone := [rank for rank in missing if record.members[rank] not in latest.workers]:
                raise RendezvousError(f"{name_ranks(gone)} exited without joining", gone)
            if not timer.time_left:
                raise RendezvousError(f"it had not joined after {timeout:g} s", missing)
            if waited := timer.take_warning():
                logger.warning(
                    "rank %d has waited %.0f s for %s to join version %d of the job. "
                    "The job goes on without them after %g s.",
                    *(ranks[self._key(self.id)], waited, name_ranks(missing)),
                    *(record.version, timeout),
                )
            changed = self._wait(awaited)

    def close(self) -> None:
        if self._store.persistent:
            best_effort(lambda: self._store.delete(self._key(self.id)))
        self._watch.close()
        self._store.close()

    def abandon_after_fork(self) -> None:
        self._store.abandon_after_fork()
        self._watch.abandon_after_fork()

    def _key(self, worker: int) -> str:
        return f"worker/{self._token}/{worker}"

    def _connect(self) -> Store:
        job, family = self._job, self._settings.family
        return connect_once(self._url, job.job_id, job.secret, family, *[_REQUEST_SECONDS] * 2)

    def _claim(self) -> None:
        key = self._key(self.id)
        self._store.compare_and_set(key, None, json.dumps([os.getpid(), None, None]).encode())
        if (holder := json.loads(self._store.get(key) or b"[0]")[0]) != os.getpid():
            raise RendezvousError(
                f"worker {self.id} of job {self._job.job_id!r} is claimed twice: process {holder} "
                "already holds it. A worker must call kf.init() before it starts a subprocess."
            )

    def _wait(self, others: dict[str, bytes | None]) -> dict[str, bytes | None]:
        is_eager = self._store.persistent and self.status(self.record) is not WorkerStatus.STARTING
        turn = _EAGER_POLL_SECONDS if is_eager else _POLL_SECONDS
        known, changed = {**others, RECORD_KEY: self._stored[1]}, {}
        # The caller may not have seen the record that the watcher has just brought.
        if not self._has_news.is_set():
            changed = self._retrying(lambda: self._store.wait(known, turn))
        if RECORD_KEY in changed:
            self._take(changed.pop(RECORD_KEY))
        self._has_news.clear()
        return changed

    def _take(self, raw: bytes | None) -> None:
        self._note(record := self._registry.decode(raw))
        assert raw is not None
        self._stored = record, raw  # Even if it is older: waiting for any other would never sleep.

    def _note(self, record: JobRecord, raw: bytes | None = None) -> None:
        if record.token != self._token:
            # The watch then counts as silent, so the lease runs out.
            raise StoreError("The store holds another job's record.")
        with self._lock:
            if record.serial > self._serial:
                self.record, self._serial = record, record.serial
                self._on_record(record)
                self._has_news.set()
            if raw is not None and record.serial == self._serial:
                self._stored = record, raw

    def _retrying(self, action: Callable[[], T]) -> T:
        start, limit, has_warned = time.monotonic(), self._settings.join_timeout, False
        while True:
            try:
                return action()
            except StoreUnreachableError as error:
                waited = time.monotonic() - start
                if waited > limit:
                    raise StoreUnreachableError(
                        f"worker {self.id} gave up after {limit:g} s (KUNGFU_JOIN_TIMEOUT). {error}"
                    ) from error
                if waited > 1 and not has_warned:
                    has_warned = True
                    logger.warning(
                        "worker %d stands still, for up to %g s, since the job may go on without "
                        "it. %s",
                        *(self.id, limit, error),
                    )
                pause_before_retry(waited)
