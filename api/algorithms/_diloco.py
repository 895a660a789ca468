"""DiLoCo (arXiv 2311.08105), with the fragments and overlap of Streaming DiLoCo (2501.18512).

Each rank trains its own weights w. All hold the same *global weights* z and outer momentum m. The
flat arrays are cut into equal *fragments*, and each has an *exchange* once in a period:

    d = mean(z - w)         the exchange begins
    m = momentum * m + d    `overlap` steps later: the outer step, which is Nesterov's
    z = z - rate * (d + momentum * m)
    w = z + what w has moved since the exchange began

Nothing changes until an exchange ends. So one that is dropped loses no training: the next has it.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kungfu._core import ErrorFeedback, Flat, Group, Handle, check_compression
from kungfu._frameworks._checksums import checksum
from kungfu.algorithms._algorithm import Algorithm
from kungfu.collective import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.collective.arguments import check_count, check_number

_EMPTY: Flat = np.empty(0, np.float32)
_INTERRUPTIONS = PeerLostError, CollectiveTimeoutError


@dataclass
class _Exchange:
    """One fragment's exchange. Its arrays never change once it has arrived."""

    due: int  # The step that ends it.
    start: int  # The fragment's place in the flat arrays.
    sent: Flat  # This rank's weights when it began.
    mean: Flat
    calls: list[Handle[Any]] = field(default_factory=list)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.mean))

    def wait(self) -> None:
        results = [call.wait() for call in self.calls]
        if results and not results[0]:
            raise MismatchError(
                "The ranks' global weights differ in DiLoCo. Once training has begun, all must "
                "load states of the same step, and freeze the same parameters."
            )
        self.calls = []


class DiLoCo(Algorithm):
    """Ranks step by themselves, and take an outer step on their mean change every `period` steps.

    The `fragments` of the model take turns, and each one's exchange runs during `overlap` steps.
    """

    _compared = "period", "fragments", "overlap", "compression", "outer_rate", "outer_momentum"

    def __init__(
        self,
        period: int = 100,
        *,
        fragments: int = 1,
        overlap: int = 0,
        compression: str | None = None,
        outer_rate: float = 0.7,
        outer_momentum: float = 0.9,
        group: Group | None = None,
    ) -> None:
        super().__init__(group=group)
        self.period = check_count(period, "period")
        self.fragments = check_count(fragments, "fragments")
        self.overlap = check_count(overlap, "overlap", 0)
        self.compression = check_compression(compression)
        self.outer_rate = check_number(outer_rate, "outer_rate", 0)
        self.outer_momentum = check_number(outer_momentum, "outer_momentum", 0, 1)
        if self.overlap >= self.period // self.fragments:
            raise ValueError(
                f"Each exchange must end before the next begins, so period must be at least "
                f"fragments * (overlap + 1), which is {fragments * (overlap + 1)}, not {period}."
            )
        if not self.outer_rate or self.outer_momentum == 1:
            raise ValueError("outer_rate must be above 0, and outer_momentum below 1")
        self._global = self._momentum = _EMPTY
        self._changes = 0  # How often the global weights have been set. The most are the newest.
        self._exchange: _Exchange | None = None
        self._rounding: dict[int, ErrorFeedback] = defaultdict(ErrorFeedback)  # By each `start`.
        self._is_in_state_dict = False  # Whether the two arrays must be copied before a change.
        self._is_new_group = self._is_unchecked = True

    @property
    def needs_weights_before(self) -> bool:
        return self._is_unchecked

    @property
    def needs_weights_after(self) -> bool:
        return self._is_unchecked or self._is_ending or self._fragment_due() is not None

    def span_after(self, size: int) -> slice:
        if self._is_unchecked:
            return slice(0, size)
        if (fragment := self._fragment_due()) is None:
            return self._exchange.span if self._exchange else slice(0, 0)
        return slice(0, size) if self._exchange else self._span_of(fragment)

    def drop_exchanges(self) -> None:
        """The global weights then start again from the ranks' mean. The momentum is kept."""
        self._changes += bool(self._global.size)
        self._global, self._exchange, self._is_unchecked = _EMPTY, None, True
        self._rounding.clear()

    def state_dict(self) -> dict[str, Any]:
        """Waits for an exchange that is under way, and includes it unless it has failed."""
        saved = None
        if (exchange := self._exchange) is not None:
            with suppress(*_INTERRUPTIONS):  # Training on would still raise.
                exchange.wait()
                saved = {key: getattr(exchange, key) for key in ("due", "start", "sent", "mean")}
        self._is_in_state_dict = True
        return super().state_dict() | {
            "global_weights": self._global,
            "momentum": self._momentum,
            "changes": self._changes,
            "exchange": saved,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._global, self._momentum = (np.array(state[x]) for x in ("global_weights", "momentum"))
        self._changes = int(state["changes"])
        if (saved := state["exchange"]) is not None:
            arrays = np.array(saved["sent"]), np.array(saved["mean"])
            self._exchange = _Exchange(int(saved["due"]), int(saved["start"]), *arrays)

    def _start_in(self, group: Group) -> None:
        super()._start_in(group)
        self._is_new_group = self._is_unchecked = True

    def _update_before(self, group: Group, weights: Flat) -> None:
        calls = self.calls_in(group, "the start")
        if self._is_new_group:
            self._adopt_newest_state(calls, weights)
        if not _fits(self._global, weights):
            self._start_from_mean(calls, weights)
        self._is_new_group = self._is_unchecked = False

    def _adopt_newest_state(self, calls: Group, weights: Flat) -> None:
        """After a loss, some ranks may have ended an exchange that others have not."""
        exchange, due = self._exchange, -1
        if exchange is not None:
            with suppress(*_INTERRUPTIONS):
                exchange.wait()
                due = exchange.due
        own = [self._changes, checksum(self._global, self._momentum), due]
        table = calls.all_gather(np.array(own, np.int64))
        if due < 0 or (table != table[0]).any():
            self._exchange = None
        if (table[:, :2] != table[0, :2]).any():
            root, old = int(table[:, 0].argmax()), self._global
            state = (old, self._momentum) if calls.rank() == root else None
            new, momentum = map(np.array, calls.broadcast_object(state, root=root))
            if _fits(new, weights):
                # Weights from before an outer step would undo it at the next exchange.
                np.copyto(weights, new, where=new != old if _fits(old, new) else True)
            self._global, self._momentum, self._changes = new, momentum, int(table[root, 0])

    def _start_from_mean(self, calls: Group, weights: Flat) -> None:
        # Ranks usually start alike, and a slow link then need not carry the model.
        if not calls.consensus(weights):
            weights[:] = calls.all_reduce(weights, op="avg")
        self._global, self._exchange = weights.copy(), None
        self._changes += 1
        if not _fits(self._momentum, weights):
            self._momentum = np.zeros_like(self._global)

    def _update_after(self, group: Group, weights: Flat) -> None:
        if self._is_unchecked:
            self._update_before(group, weights)
        if not _fits(self._global, weights):
            raise ValueError(
                f"The weights are {weights.dtype}[{weights.size}], but DiLoCo began with "
                f"{self._global.dtype}[{self._global.size}]. Call drop_exchanges() after changing "
                "the parameters."
            )
        if (fragment := self._fragment_due()) is not None:
            self._end_exchange(weights)  # Only a state that was saved with other options has one.
            self._begin_exchange(self.calls_in(group), weights, self._span_of(fragment))
        if self._is_ending:
            self._end_exchange(weights)

    @property
    def _is_ending(self) -> bool:
        return self._exchange is not None and self._exchange.due <= self.step

    def _fragment_due(self) -> int | None:
        """Fragment f begins after (f + 1) * period // fragments steps of each period."""
        done = self.step % self.period + 1
        count = -(-done * self.fragments // self.period)
        return count - 1 if count * self.period // self.fragments == done else None

    def _span_of(self, fragment: int) -> slice:
        size, count = self._global.size, self.fragments
        return slice(fragment * size // count, (fragment + 1) * size // count)

    def _begin_exchange(self, calls: Group, weights: Flat, span: slice) -> None:
        sent = weights[span].copy()
        change = self._global[span] - sent
        feedback = self._rounding[span.start] if self.compression else None
        handles = [
            calls.consensus_async(f"{self.step} {checksum(self._global[span])}"),
            calls.all_reduce_async(change, op="avg", out=change, compression=feedback),
        ]
        self._exchange = _Exchange(self.step + self.overlap, span.start, sent, change, handles)

    def _end_exchange(self, weights: Flat) -> None:
        if (exchange := self._exchange) is None:
            return
        exchange.wait()
        self._exchange, span, mean = None, exchange.span, exchange.mean
        if not np.isfinite(mean).all():
            self._rounding.pop(span.start, None)  # The error of diverged weights is as large.
            raise FloatingPointError(
                f"Some rank's weights have become NaN or infinite, by step {self.step + 1}. DiLoCo "
                "has kept them from the other ranks. Resume from a checkpoint, with a lower rate."
            )
        if self._is_in_state_dict:
            self._global, self._momentum = self._global.copy(), self._momentum.copy()
            self._is_in_state_dict = False
        own, shared, momentum = weights[span], self._global[span], self._momentum[span]
        momentum *= self.outer_momentum
        momentum += mean
        shared -= self.outer_rate * (mean + self.outer_momentum * momentum)
        own -= exchange.sent
        own += shared
        for frozen in self.frozen:  # They would go on moving for many periods.
            self._momentum[frozen] = 0
        self._changes += 1


def _fits(array: Flat, weights: Flat) -> bool:
    return (array.shape, array.dtype) == (weights.shape, weights.dtype)
