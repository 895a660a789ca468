"""What takes the world's place in a worker that is not yet, or no longer, one of its ranks."""

import logging
from typing import Any, NoReturn

from kungfu._core._group import NonMemberGroup
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")


class JoinerWorld(NonMemberGroup):
    """A joiner's world until it reaches `kf.elastic.run`, with the rank that it expects."""

    _hosts: Any = None  # In place of the property that refuses.

    def __init__(self, rank: int, hosts: list[str]) -> None:
        super().__init__(range(len(hosts)))
        self._rank, self._hosts = rank, hosts

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """Does nothing, since the members passed it long ago."""

    def refuse_call(self) -> NoReturn:
        raise KungFuError(
            "This worker was added to a running job, so it can make no call before the function "
            "that has @kf.elastic.run: the other ranks are past this point. Move the call into "
            "that function, or keep its result in the State."
        )


class DetachedWorld(NonMemberGroup):
    """The world of a worker that has left the job. Its rank is -1."""

    def local_rank(self) -> int:
        return -1

    def local_size(self) -> int:
        return 0

    def refuse_call(self) -> NoReturn:
        logger.info("This worker has left the job, so it exits at its next call.")
        raise SystemExit(0)
