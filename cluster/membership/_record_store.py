"""The membership record in its store. Calls block, and raise `StoreError` as the store does."""

import os
import time

from kungfu.cluster._errors import ConfigurationError, StoreError
from kungfu.cluster.membership._decision import decide
from kungfu.cluster.membership._events import Event, Offer
from kungfu.cluster.membership._record import MAX_ELASTIC_WORKERS, JobPolicy, JobRecord, WorkerEntry
from kungfu.cluster.stores._store import Store

RECORD_KEY = "membership"
# Its presence makes a worker elastic.
WORKER_VARIABLE = "KUNGFU_WORKER_ID"


def beat_key(agent: str) -> str:
    return f"beat/{agent}"


class RecordStore:
    """With a `token`, it refuses to touch the record of any other run."""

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

    def open(self, policy: JobPolicy, size: int, offer: Offer, *, version: int = 0) -> JobRecord:
        """Creates the job with `size` workers to come, or adds the offer to the one that runs.

        With size 0, a new job starts no worker until it is asked to. A record that a dead job left
        is replaced, which takes up to its `beat_timeout` to find out.
        """
        if not 1 <= policy.min_size <= policy.max_size <= MAX_ELASTIC_WORKERS:
            raise ConfigurationError(
                f"An elastic job needs 1 <= -min-np <= -max-np <= {MAX_ELASTIC_WORKERS}, "
                f"but they are {policy.min_size} and {policy.max_size}."
            )
        while True:
            raw = self.store.get(RECORD_KEY)
            if raw is not None and self.is_live(JobRecord.decode(raw)):
                return self.apply(offer)
            empty = JobRecord(os.urandom(6).hex(), policy, size, version=version - 1)
            record = decide(empty, [offer], time.time()).record
            if self.store.compare_and_set(RECORD_KEY, raw, record.encode()):
                return record

    def is_live(self, record: JobRecord) -> bool:
        """Whether some agent still runs the job. In a shared store, this waits for a beat."""
        if record.outcome or not record.agents:
            return False
        if not self.store.persistent:
            return True
        keys = [beat_key(agent) for agent in record.agents]
        beats = dict(zip(keys, self.store.get_many(keys), strict=True))
        return bool(self.store.wait(beats, record.policy.beat_timeout))

    def apply(self, *events: Event) -> JobRecord:
        """Decides, and returns the record that results. A refused request changes nothing."""
        while True:
            before = self.decode(raw := self.store.get(RECORD_KEY))
            after = decide(before, events, time.time()).record
            # Each lost race is another's success, so this ends.
            if after is before or self.store.compare_and_set(RECORD_KEY, raw, after.encode()):
                return after

    @staticmethod
    def worker_environ(record: JobRecord, worker: WorkerEntry) -> dict[str, str]:
        """What an elastic worker needs besides `Job.to_environ()`."""
        return {
            WORKER_VARIABLE: f"{record.token}/{worker.id}",
            "KUNGFU_INIT_CLUSTER_VERSION": str(record.version + worker.is_joiner),
            "KUNGFU_INIT_PROGRESS": str(record.progress),
        }
