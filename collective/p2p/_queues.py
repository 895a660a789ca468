"""The sending ends of queues: copies that wait here until their receiver takes them."""

import logging
import threading
from bisect import bisect_left
from collections import deque
from typing import Any, NamedTuple

from kungfu.collective._errors import PeerLostError
from kungfu.collective.p2p._buffers import SendBuffer
from kungfu.collective.p2p._call import PeerCall, Steps
from kungfu.collective.p2p._messages import UNATTENDED, finish, post_send
from kungfu.collective.p2p._open_calls import OpenCalls
from kungfu.collective.p2p._routes import Route
from kungfu.native import TRANSFERRED, WAITING, KungFuError, Transfer, lib

logger = logging.getLogger("kungfu")

_MOST_BYTES = 64 << 20
_MOST_ARRAYS = 1024


class _Entry(NamedTuple):
    """An unsent array. `start` and `end` count the bytes that have been put to its queue."""

    start: int
    end: int
    transfer: Transfer
    route: Route


class SendQueues:
    """Keeps what was put until it is sent, and bounds how much may wait. For any thread."""

    def __init__(self, calls: OpenCalls) -> None:
        self._calls = calls
        self._backlogs: dict[tuple[int | None, bytes], deque[_Entry]] = {}
        self._failures: dict[int | None, Exception] = {}
        self._lock = threading.RLock()
        calls.on_sweep = self.prune

    def put(self, call: PeerCall[Any], source: SendBuffer) -> Steps[None]:
        yield from self.begin_put(call, source)[1]

    def begin_put(self, call: PeerCall[Any], source: SendBuffer) -> tuple[None, Steps[None]]:
        """Takes the array's place in its queue. It is held there until the steps admit it."""
        route = call.route
        with self._lock:
            backlog = self._backlogs.get(key := (route.rank, route.key)) or deque()
            self._prune(backlog)
            if isinstance(failure := self._failures.get(route.rank), PeerLostError):
                raise PeerLostError(str(failure), failure.ranks) from failure
            if failure is not None:
                raise KungFuError(f"an earlier put to rank {route.rank} failed: {failure}")
            start = backlog[-1].end if backlog else 0
            # The arrays before this index must go first. An empty queue takes any one array.
            least = (start + source.nbytes - _MOST_BYTES,)
            kept = bisect_left(backlog, least, max(0, len(backlog) + 1 - _MOST_ARRAYS))
            last_ahead = backlog[kept - 1] if kept else None
            transfer = post_send(call, source, UNATTENDED | lib.KF_HELD * bool(kept))
            entry = _Entry(start, start + source.nbytes, transfer, route)
            if transfer.state == WAITING:
                backlog.append(entry)
                self._backlogs[key] = backlog
                self._calls.keep_sweeping()
        return None, self._admit(call, source, backlog, entry, last_ahead)

    def receivers(self) -> set[int]:
        self.prune()
        return {rank for rank, _ in tuple(self._backlogs) if rank is not None}

    def prune(self) -> bool:
        """Frees what has been sent. Returns whether anything is left."""
        # A signal's handler that needs the loop may be holding the lock.
        if not self._lock.acquire(blocking=False):
            return True
        try:
            for key, backlog in tuple(self._backlogs.items()):
                self._prune(backlog)
                if not backlog:
                    del self._backlogs[key]
            return bool(self._backlogs)
        finally:
            self._lock.release()

    def close(self) -> None:
        self.prune()
        backlogs, self._backlogs = self._backlogs, {}
        for backlog in filter(None, tuple(backlogs.values())):
            _drop(backlog, "the group closed before it took them")

    def _admit(
        self,
        call: PeerCall[Any],
        source: SendBuffer,
        backlog: deque[_Entry],
        entry: _Entry,
        last_ahead: _Entry | None,
    ) -> Steps[None]:
        try:
            if last_ahead is not None or source.mirror is not None:
                call.has_urgent_step = True
                yield from source.load()
                while last_ahead is not None and (ahead := self._oldest(backlog, last_ahead)):
                    yield ahead
                entry.transfer.release()
                call.has_urgent_step = False
            if entry.transfer.state > TRANSFERRED:
                yield from finish(entry.transfer)
            call.transfers.remove((entry.transfer, entry.route))
        except BaseException:
            with self._lock:
                if backlog and backlog[-1] is entry:
                    backlog.pop()
            raise

    def _oldest(self, backlog: deque[_Entry], last: _Entry) -> Transfer | None:
        """A transfer up to `last` that is unsent. Each put first waits for one of its own."""
        if last.transfer.state == WAITING:
            return last.transfer
        with self._lock:
            self._prune(backlog)
            return backlog[0].transfer if backlog and backlog[0].end < last.end else None

    def _prune(self, backlog: deque[_Entry]) -> None:
        while backlog and (state := backlog[0].transfer.state) != WAITING:
            if state in (TRANSFERRED, lib.KF_RETRACTED):
                backlog.popleft()
            else:
                _, _, transfer, route = backlog[0]
                self._failures[route.rank] = error = self._calls.fault_of(transfer, route)
                _drop(backlog, str(error))


def _drop(backlog: deque[_Entry], reason: str) -> None:
    count = sum(entry.transfer.state not in (TRANSFERRED, lib.KF_RETRACTED) for entry in backlog)
    logger.warning(
        "dropping %d queued array(s) for rank %d: %s", count, backlog[0].route.rank, reason
    )
    while backlog:
        if (transfer := backlog.pop().transfer).state == WAITING:
            transfer.retract()
