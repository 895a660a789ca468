"""The interface of every rendezvous store."""

import logging
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self, TypeVar
from urllib.parse import quote

from kungfu.cluster._errors import StoreError, StoreUnreachableError
from kungfu.cluster.stores._url import StoreUrl
from kungfu.transport.timers import Deadline

logger = logging.getLogger("kungfu")

T = TypeVar("T")

# etcd, the strictest of the servers, takes 1.5 MiB a request, and a swap carries two values.
LARGEST_VALUE = 512 * 1024
# A request to etcd carries 128 of them.
_LONGEST_KEY = 4096
# Keeps the news of a lost rank well within a second.
_LONGEST_POLL_INTERVAL = 0.25
# The most that a dead store may delay a rank that is failing or leaving.
BEST_EFFORT_TIMEOUT = 1.0
# One silent address must not use up the time that the next one needs.
LONGEST_ATTEMPT = 5.0
OVERDUE_SECONDS = 1.0
# What an outage may seem to last longer than it did: from the last heartbeat before it, and until
# the first dial after it.
RECONNECT_SECONDS = 3.0


@dataclass(eq=False, repr=False)
class Store(ABC):
    """Small values under text keys, seen by one job. Calls block, and threads may share a store.

    A call whose connection breaks or goes dark is sent again, though a swap takes effect only once.
    It raises `StoreError` if the server is gone, or does not answer within `timeout`. A write that
    raised may or may not have happened.
    """

    url: StoreUrl
    job_id: str
    secret: bytes
    family: int
    timeout: float
    # Called every few seconds while a reply is overdue, with the reason. Raising ends the request.
    on_silence: Callable[[StoreError], None] | None = None
    _closed: threading.Event = field(default_factory=threading.Event)
    _last_change_at: float | None = None
    # Whether keys outlive the job, so that a later job with the same id finds them.
    persistent: ClassVar[bool] = True

    @abstractmethod
    def connect(self, timeout: float) -> None:
        """Makes one attempt. `StoreUnreachableError` means that another may succeed."""

    @abstractmethod
    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        """The value of each key, or None where it has none. Not an atomic snapshot."""

    @abstractmethod
    def set(self, key: str, value: bytes) -> None: ...

    @abstractmethod
    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        """Atomically sets `key` if it holds `expected` (None: nothing). Says whether it did."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Removes `key`, if it is there."""

    def send_heartbeat(self, key: str) -> None:
        """Changes what `read_heartbeats` gives for `key`, and takes no more room each time."""
        self.set(key, os.urandom(8).hex().encode())

    def read_heartbeats(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.get_many(keys)

    def close(self) -> None:
        """Ends the connection, if the store keeps one."""
        self._closed.set()

    def abandon_after_fork(self) -> None:  # noqa: B027
        """In a forked child, lets go of the parent's connection. The store is unusable after."""

    def get(self, key: str) -> bytes | None:
        return self.get_many([key])[0]

    def wait(self, known: Mapping[str, bytes | None], timeout: float) -> dict[str, bytes | None]:
        """Waits until some keys differ from their `known` values, and returns those keys' values.

        None stands for an absent key. After `timeout` seconds with no change, returns `{}`.
        """
        deadline = time.monotonic() + timeout
        while True:
            current = zip(known, self.get_many(list(known)), strict=True)
            changed = {key: value for key, value in current if value != known[key]}
            now = time.monotonic()
            if changed or self._last_change_at is None:
                self._last_change_at = now
            if changed or now >= deadline:
                return changed
            quiet = now - self._last_change_at
            # Quick while the others are likely just behind, and cheap once they are not.
            if self._closed.wait(min(0.002 + quiet / 2, _LONGEST_POLL_INTERVAL, deadline - now)):
                raise self._error("was closed.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _retrying(self, attempt: Callable[[], T]) -> T:
        """Repeats a request until it is answered. A refused dial is a death, and not a break."""
        deadline = Deadline(self.timeout)
        while not self._closed.is_set():
            try:
                return attempt()
            except StoreUnreachableError as error:
                if isinstance(error.__cause__, ConnectionRefusedError) or not deadline.time_left:
                    raise
                logger.debug("%s Trying again.", error)
                if (on_silence := self.on_silence) and deadline.waited > OVERDUE_SECONDS:
                    on_silence(error)
                pause_before_retry(deadline.waited)
        raise self._error("was closed.")

    def _scoped(self, key: str) -> str:
        """The key's name in a server that jobs share. No job's prefix begins another's."""
        return f"kungfu/{quote(os.fsencode(self.job_id), safe='')}/{check_key(key)}"

    def _error(self, what: str, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"The rendezvous store at {self.url} {what}")

    def _check_values(self, reply: object, count: int) -> list[bytes | None]:
        if isinstance(reply, list) and len(reply) == count:
            if all(isinstance(value, bytes | None) for value in reply):
                return reply
        raise self._garbled()

    def _garbled(self) -> StoreError:
        return self._error("sent a garbled reply. Check that the URL names the right server.")

    def _unreachable(self, cause: Exception) -> StoreUnreachableError:
        return StoreUnreachableError(f"Cannot reach the rendezvous store at {self.url} ({cause}).")

    def _lost(self, cause: Exception) -> StoreUnreachableError:
        return StoreUnreachableError(f"Lost the rendezvous store at {self.url} ({cause}).")


def pause_before_retry(waited: float) -> None:
    """Backs off in step with the time waited, with jitter so that ranks do not dial at once."""
    time.sleep(min(0.004 + waited / 8, 0.5) * random.SystemRandom().uniform(0.5, 1))


def check_value(value: bytes) -> bytes:
    if not isinstance(value, bytes):
        raise TypeError(f"A store holds bytes, not {type(value).__name__}.")
    if len(value) > LARGEST_VALUE:
        raise ValueError(
            f"A value of {len(value)} bytes is over the limit of {LARGEST_VALUE} for a store. "
            "Split it among several keys, or send it between ranks."
        )
    return value


def check_swap(expected: bytes | None, value: bytes) -> None:
    check_value(value)
    if expected is not None:
        check_value(expected)


def check_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A store's keys are text, not {type(key).__name__}.")
    if (size := len(key.encode())) > _LONGEST_KEY:
        raise ValueError(f"A key of {size} bytes is over the limit of {_LONGEST_KEY}. Shorten it.")
    return key


def best_effort(action: Callable[[], None]) -> None:
    """Tries a store update for a second at most, and never raises.

    It runs on a thread, since not every store's timeout can be shortened.
    """

    def attempt() -> None:
        try:
            action()
        except Exception as error:
            logger.debug("Could not update the rendezvous store: %s", error)

    thread = threading.Thread(target=attempt, name="kungfu-store-update", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        # Python 3.12 starts no thread once it has begun to exit.
        attempt()
    else:
        thread.join(BEST_EFFORT_TIMEOUT)
