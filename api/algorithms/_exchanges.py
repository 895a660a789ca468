"""Sends and receives the messages of gossip, and keeps those that are not merged yet."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kungfu._core import Flat, Group, Handle
from kungfu.collective import MismatchError, PeerLostError

# The weight is a float64 whatever the model is, so that its rounding does not add up.
_WEIGHT_BYTES = 8


class GossipMessage:
    """A share of a rank's numerator, then of its push-sum weight, in one buffer."""

    def __init__(self, like: Flat) -> None:
        self.wire = np.empty(like.nbytes + _WEIGHT_BYTES, np.uint8)
        self.numerator: Flat = self.wire[: like.nbytes].view(like.dtype)
        self._weight = self.wire[like.nbytes :].view(np.float64)

    @property
    def weight(self) -> float:
        return float(self._weight[0])

    @weight.setter
    def weight(self, value: float) -> None:
        self._weight[0] = value

    def __str__(self) -> str:
        return f"{self.numerator.dtype}[{self.numerator.size}]"

    def fits(self, array: Flat) -> bool:
        return (self.numerator.shape, self.numerator.dtype) == (array.shape, array.dtype)


@dataclass
class _StepExchange:
    """The sends and receives of one step."""

    due: int  # The step that merges it.
    incoming: list[GossipMessage]
    outgoing: list[GossipMessage] = field(default_factory=list)
    calls: list[Handle[Any]] = field(default_factory=list)

    def wait(self) -> None:
        while self.calls:
            try:
                self.calls[-1].wait()
            except MismatchError as error:
                raise MismatchError(
                    "The ranks gossip models of different sizes or dtypes: this rank's is "
                    f"{self.incoming[0]}. Every rank must train the same parameters."
                ) from error
            self.calls.pop()


class Exchanges:
    """One rank's exchanges that have begun and are not merged yet, oldest first."""

    def __init__(self) -> None:
        self._open: deque[_StepExchange] = deque()
        self._spare: list[GossipMessage] = []  # Fresh memory costs a page fault for every 4 KiB.

    def new_message(self, like: Flat) -> GossipMessage:
        while self._spare:
            if (message := self._spare.pop()).fits(like):
                return message
        return GossipMessage(like)

    def begin(
        self,
        group: Group,
        name: str,
        share: GossipMessage,
        targets: list[int],
        sources: list[int],
        due: int,
    ) -> None:
        incoming = [self.new_message(share.numerator) for _ in sources]
        calls = [group.send_async(share.wire, rank, name=name) for rank in targets]
        # Receives come last, so are awaited first: they are what notices a mismatch.
        for rank, message in zip(sources, incoming, strict=True):
            calls.append(group.recv_async(rank, name=name, out=message.wire))
        self._open.append(_StepExchange(due, incoming, [share], calls))

    def merge(self, step: int, total: GossipMessage) -> None:
        """Adds what is due to `total`, in a fixed order."""
        while self._open and (exchange := self._open[0]).due <= step:
            exchange.wait()
            for message in exchange.incoming:
                if not message.fits(total.numerator):
                    raise ValueError(
                        f"The weights are {total}, but the gossip under way is of {message}. Was "
                        "the state loaded from another model?"
                    )
                total.numerator += message.numerator
                total.weight += message.weight
            self._spare += exchange.incoming + exchange.outgoing
            self._open.popleft()

    def wait(self, *, unless_lost: bool = False) -> None:
        for exchange in self._open:
            with suppress(*([PeerLostError] if unless_lost else [])):
                exchange.wait()

    def arrived(self) -> list[tuple[int, GossipMessage]]:
        return [(e.due, message) for e in self._open if not e.calls for message in e.incoming]

    def replace(self, arrived: list[tuple[int, GossipMessage]]) -> None:
        """Keeps only `arrived`. Dropped calls still run, so the peers' messages stay in order."""
        self._open = deque(_StepExchange(due, [message]) for due, message in arrived)
