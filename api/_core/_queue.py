"""A FIFO of arrays from one rank to another."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kungfu._core._group import Group


class Queue:
    """Made by `new_queue`. Only `src` puts, and only `dst` gets."""

    def __init__(self, group: "Group", src: int, dst: int, number: int) -> None:
        self.src, self.dst = src, dst
        self._group, self._number = group, number

    def put(self, x: Any, *, timeout: float | None = None) -> None:
        """Copies `x`, and waits only while the queue is full."""
        self._require(self.src, "put")
        self._group.put(x, self.dst, queue=self._number, timeout=timeout)

    def get(self, *, out: Any = None, timeout: float | None = None) -> Any:
        """Waits for the oldest array."""
        self._require(self.dst, "get")
        return self._group.get(self.src, queue=self._number, out=out, timeout=timeout)

    def _require(self, rank: int, verb: str) -> None:
        if self._group.rank() != rank:
            raise ValueError(
                f"this queue runs from rank {self.src} to rank {self.dst}, "
                f"so only rank {rank} can {verb}"
            )
