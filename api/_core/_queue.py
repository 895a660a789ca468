"""A FIFO of arrays from one rank to another."""

from collections.abc import Callable
from typing import Any


class Queue:
    """Made by `new_queue`. Only `src` puts, and only `dst` gets."""

    def __init__(
        self, src: int, dst: int, rank: int, put: Callable[..., None], get: Callable[..., Any]
    ) -> None:
        self.src, self.dst = src, dst
        self._rank, self._put, self._get = rank, put, get

    def put(self, x: Any, *, timeout: float | None = None) -> None:
        """Copies `x`, and waits only while the queue is full."""
        self._require(self.src, "put")
        self._put(x, self.dst, timeout=timeout)

    def get(self, *, out: Any = None, timeout: float | None = None) -> Any:
        """Waits for the oldest array."""
        self._require(self.dst, "get")
        return self._get(self.src, out=out, timeout=timeout)

    def _require(self, rank: int, verb: str) -> None:
        if self._rank != rank:
            raise ValueError(
                f"this queue runs from rank {self.src} to rank {self.dst}, "
                f"so only rank {rank} can {verb}"
            )
