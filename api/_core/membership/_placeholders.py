"""What takes the world's place in a worker that is not yet, or no longer, one of its ranks."""

import logging
from typing import NoReturn

from kungfu._core._group import NonMemberGroup
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")


class _PlaceholderWorld(NonMemberGroup):
    """Answers questions about ranks, and makes no calls."""

    def __init__(self, rank: int, hosts: list[str]) -> None:
        super().__init__(range(len(hosts)))
        self._rank, self._hosts = rank, hosts

    def rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        rank = self._rank
        return -1 if rank < 0 else self._hosts[:rank].count(self._hosts[rank])

    def local_size(self) -> int:
        return 0 if self._rank < 0 else self._hosts.count(self._hosts[self._rank])


class JoinerWorld(_PlaceholderWorld):
    """A joiner's world until it reaches `kf.elastic.run`, with the rank that it expects."""

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """Does nothing, since the members passed it long ago."""

    def refuse_call(self) -> NoReturn:
        raise KungFuError(
            "This worker was added to a running job, so it can make no call before the function "
            "that has @kf.elastic.run: the other ranks are past this point. Move the call into "
            "that function, or keep its result in the State."
        )


class DetachedWorld(_PlaceholderWorld):
    """The world of a worker that has left the job. Its rank is -1."""

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        self.refuse_call()

    def refuse_call(self) -> NoReturn:
        logger.info("This worker has left the job, so it exits at its next call.")
        raise SystemExit(0)
