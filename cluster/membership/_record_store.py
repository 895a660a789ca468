"""The membership record in its store. Calls block, and raise `StoreError` as the store does."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kungfu.cluster._errors import StoreError
from kungfu.cluster.membership._decision import decide
from kungfu.cluster.membership._events import Event, Offer, RefusedError
from kungfu.cluster.membership._record import JobPolicy, JobRecord, WorkerEntry, has_ended
from kungfu.cluster.stores._store import Store, pause_before_retry
from kungfu.transport.timers import Deadline

RECORD_KEY = "membership"
# Its presence makes a worker elastic.
WORKER_VARIABLE = "KUNGFU_WORKER_ID"
# A fixed job's heartbeat timeout is long, and the next job with its id should not wait that out.
_FIXED_PROOF_OF_DEATH = 3.5
# The launchers of a fixed job all write at about the same time. This long for each spreads them.
_BACKOFF_PER_HOST = 0.004


def heartbeat_key(launcher: str) -> str:
    return f"heartbeat/{launcher}"


class RecordStore:
    """Reads and changes the record. With a `token`, it refuses that of any other run."""

    def __init__(self, store: Store, token: str | None = None) -> None:
        self.store, self._token = store, token

    def decode(self, raw: bytes | None) -> JobRecord:
        if raw is None:
            raise StoreError("The store holds no elastic job. Start one with -min-np or -w.")
        record = JobRecord.decode(raw)
        if self._token not in (None, record.token):
            raise StoreError("This job has ended, and a later one with the same id has its store.")
        return record

    def read(self) -> JobRecord | None:
        raw = self.store.get(RECORD_KEY)
        return None if raw is None else JobRecord.decode(raw)

    def if_live(self, raw: bytes | None) -> JobRecord | None:
        """The stored record, if a launcher still runs it. In a shared store, awaits a heartbeat."""
        if raw is None or has_ended(raw) or not (record := JobRecord.decode(raw)).launchers:
            return None
        is_live = not self.store.persistent or self.await_heartbeat(record, record.launchers)
        return record if is_live else None

    def await_heartbeat(self, record: JobRecord, launchers: Sequence[str]) -> bool:
        """Whether any of these launchers shows in time that it is alive."""
        keys, policy = [heartbeat_key(launcher) for launcher in launchers], record.policy
        known = self.store.read_heartbeats(keys)
        deadline = Deadline(_FIXED_PROOF_OF_DEATH if policy.is_fixed else policy.heartbeat_timeout)
        while deadline.time_left:
            pause_before_retry(min(deadline.waited, 1.0))
            if self.store.read_heartbeats(keys) != known:
                return True
        return False

    def open(
        self,
        policy: JobPolicy,
        size: int,
        offer: Offer,
        *,
        version: int = 0,
        shared_settings: Mapping[str, str] | None = None,
        once: bool = False,
    ) -> JobRecord:
        """Returns the job that runs, unchanged, or else creates one with `size` workers to come.

        With size 0, a new job starts no worker until it is asked to. A record that a dead job left
        is replaced, which takes up to its `heartbeat_timeout` to find out. So is a finished job's,
        but with `once` that is returned.
        """
        empty = JobRecord(os.urandom(6).hex(), policy, size, None, dict(shared_settings or {}))
        empty.version = version - 1
        while (record := self.if_live(raw := self.store.get(RECORD_KEY))) is None:
            if once and raw is not None and (record := JobRecord.decode(raw)).has_finished:
                break
            record = decide(empty, [offer], time.time())
            if self.store.compare_and_set(RECORD_KEY, raw, record.encode()):
                break
        return record

    def apply(self, *events: Event, known: tuple[JobRecord, bytes] | None = None) -> JobRecord:
        """Decides, and returns the record that results. A refused request changes nothing.

        `known` is a record and its stored form. If that is still the newest, it saves a read.
        """
        if known is not None:
            with suppress(RefusedError):
                after = decide(known[0], events, time.time())
                is_change = after is not known[0]
                if is_change and self.store.compare_and_set(RECORD_KEY, known[1], after.encode()):
                    return after
        while True:
            before = self.decode(raw := self.store.get(RECORD_KEY))
            after = decide(before, events, time.time())
            # Each lost race is another's success, so this ends.
            if after is before or self.store.compare_and_set(RECORD_KEY, raw, after.encode()):
                return after
            if before.policy.is_fixed:
                time.sleep(random.uniform(0, _BACKOFF_PER_HOST * len(before.policy.host_order)))

    def overwrite(self, record: JobRecord) -> None:
        """For the only writer of a record. A later job's is left alone."""
        raw = self.store.get(RECORD_KEY)
        if raw is None or JobRecord.decode(raw).token == record.token:
            self.store.compare_and_set(RECORD_KEY, raw, record.encode())

    @staticmethod
    def worker_environ(record: JobRecord, worker: WorkerEntry) -> dict[str, str]:
        """What an elastic worker needs besides `Job.to_environ()`."""
        return {
            WORKER_VARIABLE: f"{record.token}/{worker.id}",
            "KUNGFU_INIT_CLUSTER_VERSION": str(record.version + worker.is_joiner),
            "KUNGFU_INIT_PROGRESS": str(record.progress),
        }
