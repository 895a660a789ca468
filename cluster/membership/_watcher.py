"""Follows the record on a thread, and for a launcher also sends and checks heartbeats."""

import logging
import threading
import time
from collections.abc import Callable

from kungfu.cluster._errors import StoreError
from kungfu.cluster.membership._events import Withdraw
from kungfu.cluster.membership._record import JobRecord
from kungfu.cluster.membership._record_store import RECORD_KEY, RecordStore, heartbeat_key
from kungfu.cluster.stores._store import Store

logger = logging.getLogger("kungfu")

_POLL_SECONDS = 0.25
_HEARTBEATS_PER_TIMEOUT = 10
_LONGEST_INTERVAL = 1.0
_LAUNCHERS_WATCHED = 8


class RecordWatcher:
    """Calls `on_record` on its thread with the record and its bytes, and again at each change.

    It owns `store`, whose connection it keeps busy. It outlasts any outage: see `silence`.
    """

    def __init__(
        self,
        store: Store,
        on_record: Callable[[JobRecord, bytes], None],
        *,
        launcher: str | None = None,
    ) -> None:
        self.last_error: StoreError | None = None
        self._store, self._on_record, self._launcher = store, on_record, launcher
        store.on_silence = self._note_error
        self._heard = time.monotonic()
        self._last_heartbeat = 0.0
        # For each other launcher, its last heartbeat, and how long we have seen it unchanged.
        self._heartbeats: dict[str, tuple[bytes | None, float]] = {}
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
        # A last heartbeat would make a job that has ended look alive, and a thread that is inside
        # gevent when Python ends crashes it.
        if threading.current_thread() is not self._thread:
            self._thread.join(4 * _POLL_SECONDS)

    def abandon_after_fork(self) -> None:
        self._store.abandon_after_fork()

    def _run(self) -> None:
        raw, record = None, None
        while not self._closing.is_set():
            asked = time.monotonic()
            try:
                if changed := self._store.wait({RECORD_KEY: raw}, _POLL_SECONDS):
                    if (latest := changed[RECORD_KEY]) is None:
                        raise StoreError("The store has lost the job's membership record.")
                    self._on_record(record := JobRecord.decode(latest), latest)
                    raw = latest
                self._heard, self.last_error = asked, None
                if record is not None and self._launcher is not None:
                    self._exchange_heartbeats(self._launcher, record)
                    self._closing.wait(_pause(record))
            except Exception as error:
                # Closing a store under a thread that uses it raises whatever its client likes.
                if self._closing.is_set():
                    return
                if not isinstance(error, StoreError):
                    raise
                self._note_error(error)
                self._closing.wait(_POLL_SECONDS)

    def _note_error(self, error: StoreError) -> None:
        logger.debug("Cannot follow the job's membership: %s", error)
        # The others may have been cut off too, and get their full time to come back.
        self.last_error, self._heartbeats = error, {}

    def _exchange_heartbeats(self, launcher: str, record: JobRecord) -> None:
        """Writes ours if it is due, and withdraws the launchers whose own has stopped."""
        timeout, now = record.policy.heartbeat_timeout, time.monotonic()
        # Launchers that come to a job wait for a heartbeat, so a job that is forming hurries.
        interval = min(timeout / _HEARTBEATS_PER_TIMEOUT, _LONGEST_INTERVAL) * record.has_begun
        if now - self._last_heartbeat < interval:
            return
        # Time in which we were frozen, or the store was, does not count against anybody.
        watched = min(now - self._last_heartbeat, interval + 2 * _POLL_SECONDS + _pause(record))
        self._last_heartbeat = now
        self._store.send_heartbeat(heartbeat_key(launcher))
        # Each watches the next few in a ring, and further as it finds them quiet. Watching all
        # would be quadratic.
        others = sorted(set(record.launchers) - {launcher}, key=lambda it: (it < launcher, it))
        reach = _LAUNCHERS_WATCHED + 2 * sum(quiet > 0 for _, quiet in self._heartbeats.values())
        reason = f"its launcher has been silent for {timeout:g} s"
        if record.policy.is_fixed:  # One loss ends the job.
            reach, reason = 1, "it was killed, or is cut off"
        del others[reach:]
        heartbeats = self._store.read_heartbeats([heartbeat_key(other) for other in others])
        before, self._heartbeats = self._heartbeats, {}
        for other, heartbeat in zip(others, heartbeats, strict=True):
            is_same = other in before and before[other][0] == heartbeat
            self._heartbeats[other] = heartbeat, before[other][1] + watched if is_same else 0.0
        silent = [other for other, (_, quiet) in self._heartbeats.items() if quiet > timeout]
        # An elastic job decides with no events too, since its cooldowns and deadlines pass.
        if silent or not record.policy.is_fixed:
            records = RecordStore(self._store, record.token)
            records.apply(*(Withdraw(other, reason=reason) for other in silent))


def _pause(record: JobRecord) -> float:
    """The time between reads, so that the many launchers of a fixed job leave the store time."""
    return len(record.policy.host_order) / 1000 if record.policy.is_fixed else 0.0
