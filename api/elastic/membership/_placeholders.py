"""What takes the world's place in a worker that is not yet, or no longer, one of its ranks."""

import logging
from collections import Counter

from kungfu._core._group import Group
from kungfu.collective import Communicator
from kungfu.collective.engine import Engine
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")


class _StandIn(Group):
    def __init__(self, rank: int, hosts: list[str]) -> None:
        self.ranks, self._member, self._queue_counts = tuple(range(len(hosts))), None, Counter()
        self._rank, self._hosts = rank, hosts

    def rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        rank = self._rank
        return -1 if rank < 0 else self._hosts[:rank].count(self._hosts[rank])

    def local_size(self) -> int:
        return 0 if self._rank < 0 else self._hosts.count(self._hosts[self._rank])

    @property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._communicator._engine

    def _refuse_if_forked(self) -> None:
        """It has no connections that a child could disturb."""


class Lobby(_StandIn):
    """A joiner's, until it reaches `kf.elastic.run`. It has the place that it expects to get."""

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """The members passed it long ago."""

    @property
    def _communicator(self) -> Communicator:
        raise KungFuError(
            "This worker was added to a running job, so it can make no call before the function "
            "that has @kf.elastic.run: the other ranks are past this point. Move the call into "
            "that function, or keep its result in the State."
        )


class Detached(_StandIn):
    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        self._communicator  # noqa: B018

    @property
    def _communicator(self) -> Communicator:
        logger.info("This worker has left the job, so it exits at its next call.")
        raise SystemExit(0)
