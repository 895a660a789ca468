"""Follows the record on a thread, and for an agent also beats."""

import logging
import os
import threading
import time
from collections.abc import Callable

from kungfu.cluster._errors import StoreError
from kungfu.cluster.membership._events import Withdraw
from kungfu.cluster.membership._record import JobRecord
from kungfu.cluster.membership._record_store import RECORD_KEY, RecordStore, beat_key
from kungfu.cluster.stores._store import Store

logger = logging.getLogger("kungfu")

_TURN_SECONDS = 0.25
_BEATS_PER_TIMEOUT = 10


class RecordWatcher:
    """Calls `on_record` on its thread with the record, and again whenever that has changed.

    It owns `store`, whose connection it keeps busy. It outlasts any outage: see `silence`.
    """

    def __init__(
        self, store: Store, on_record: Callable[[JobRecord], None], *, agent: str | None = None
    ) -> None:
        self.last_error: StoreError | None = None
        self._store, self._on_record, self._agent = store, on_record, agent
        self._heard = time.monotonic()
        self._last_beat = 0.0
        # For each other agent, its last beat and for how long we have watched that not change.
        self._beats: dict[str, tuple[bytes | None, float]] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kungfu-membership", daemon=True)
        self._thread.start()

    @property
    def silence(self) -> float:
        """At most how old, in seconds, the last record passed to `on_record` may be."""
        return time.monotonic() - self._heard

    def close(self) -> None:
        self._closing.set()
        self._store.close()
        # A last beat would make a job that has ended look alive.
        if self._agent is not None and threading.current_thread() is not self._thread:
            self._thread.join(4 * _TURN_SECONDS)

    def abandon_after_fork(self) -> None:
        self._store.abandon_after_fork()

    def _run(self) -> None:
        raw, record = None, None
        while not self._closing.is_set():
            asked = time.monotonic()
            try:
                if changed := self._store.wait({RECORD_KEY: raw}, _TURN_SECONDS):
                    if (latest := changed[RECORD_KEY]) is None:
                        raise StoreError("The store has lost the job's membership record.")
                    self._on_record(record := JobRecord.decode(latest))
                    raw = latest
                self._heard, self.last_error = asked, None
                if record is not None and self._agent is not None:
                    self._beat(self._agent, record)
            except Exception as error:
                # Closing a store under a thread that uses it raises whatever its client likes.
                if self._closing.is_set():
                    return
                if not isinstance(error, StoreError):
                    raise
                logger.debug("Cannot follow the job's membership: %s", error)
                # The others may have been cut off too, and get their full time to come back.
                self.last_error, self._beats = error, {}
                self._closing.wait(_TURN_SECONDS)

    def _beat(self, agent: str, record: JobRecord) -> None:
        timeout, now = record.policy.beat_timeout, time.monotonic()
        interval = timeout / _BEATS_PER_TIMEOUT
        if now - self._last_beat < interval:
            return
        # Time in which we were frozen, or the store was, does not count against anybody.
        watched = min(now - self._last_beat, interval + 2 * _TURN_SECONDS)
        self._last_beat = now
        self._store.set(beat_key(agent), os.urandom(8).hex().encode())
        others = [other for other in record.agents if other != agent]
        beats = self._store.get_many([beat_key(other) for other in others])
        before, self._beats = self._beats, {}
        for other, beat in zip(others, beats, strict=True):
            is_same = other in before and before[other][0] == beat
            self._beats[other] = beat, before[other][1] + watched if is_same else 0.0
        reason = f"its launcher has been silent for {timeout:g} s"
        silent = [other for other, (_, quiet) in self._beats.items() if quiet > timeout]
        # With no events too, since cooldowns and deadlines pass.
        RecordStore(self._store).apply(*(Withdraw(other, reason=reason) for other in silent))
