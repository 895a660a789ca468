"""The sending ends of queues: copies that wait here until their receiver takes them."""

import asyncio
import logging
from collections import deque

from kungfu.collective._errors import PeerLostError
from kungfu.collective.p2p._buffers import SendBuffer
from kungfu.collective.p2p._channels import Channel, Channels
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

_MOST_BYTES = 64 << 20
_MOST_ARRAYS = 1024


class _Backlog:
    """The unsent arrays of one queue."""

    def __init__(self) -> None:
        self.sources: deque[SendBuffer] = deque()
        self.nbytes = 0
        self.changed = asyncio.Event()

    def has_room(self, nbytes: int) -> bool:
        return len(self.sources) < _MOST_ARRAYS and self.nbytes + nbytes <= _MOST_BYTES


class SendQueues:
    """Sends each queue's arrays in the background, and bounds how many may wait."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._backlogs: dict[Channel, _Backlog] = {}  # Never empty, so any one array is admitted.
        self._failures: dict[int, KungFuError] = {}

    async def put(self, channel: Channel, source: SendBuffer) -> None:
        """Queues a loaded snapshot once there is room. It must be the caller's turn."""
        rank, nbytes = channel[0], source.data.size
        while (backlog := self._backlogs.get(channel)) and not backlog.has_room(nbytes):
            backlog.changed.clear()
            await backlog.changed.wait()
        if isinstance(failure := self._failures.get(rank), PeerLostError):
            raise PeerLostError(str(failure), [rank]) from failure
        if failure is not None:
            raise KungFuError(f"an earlier put to rank {rank} failed: {failure}") from failure
        if backlog is None:
            backlog = self._backlogs[channel] = _Backlog()
            self._channels.router.spawn(self._send_all(channel, backlog))
        backlog.sources.append(source)
        backlog.nbytes += nbytes

    def receivers(self) -> set[int]:
        return {rank for rank, _ in self._backlogs}

    def report_what_is_left(self) -> None:
        for (rank, _), backlog in self._backlogs.items():
            _report_loss(backlog, rank, "the group closed before it took them")

    async def _send_all(self, channel: Channel, backlog: _Backlog) -> None:
        try:
            while backlog.sources:
                await self._channels.send(channel, backlog.sources[0])
                backlog.nbytes -= backlog.sources.popleft().data.size
                backlog.changed.set()
        except KungFuError as error:
            _report_loss(backlog, channel[0], str(error))
            # Without the traceback, which would keep the arrays alive.
            self._failures[channel[0]] = type(error)(str(error))
        finally:
            del self._backlogs[channel]
            backlog.changed.set()


def _report_loss(backlog: _Backlog, rank: int, reason: str) -> None:
    count = len(backlog.sources)
    logger.warning("dropping %d queued array(s) for rank %d: %s", count, rank, reason)
