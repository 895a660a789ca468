"""Keeps what `EarlyStopping` and its kin have seen as a part of a model in an elastic State.

Each new membership calls `fit` again, which resets these callbacks, on some releases of Keras only
in part. A rank that joins has new ones.
"""

from collections import Counter
from typing import Any

from kungfu import Group

_NUMBERS = ("best", "best_epoch", "wait", "cooldown_counter")

Callbacks = dict[str, Any]


def monitoring_callbacks(callbacks: list[Any]) -> Callbacks:
    """The callbacks that watch a metric, by a key that is the same on every rank."""
    found, seen = {}, Counter[str]()
    for x in callbacks:
        if isinstance(getattr(x, "monitor", None), str):
            key = f"{type(x).__name__} {x.monitor} {getattr(x, 'filepath', '')}"
            seen[key] += 1
            found[f"{key} {seen[key]}"] = x
    return found


class CallbackStates:
    """The best values and counters of one model's monitoring callbacks."""

    def __init__(self) -> None:
        self._running: Callbacks = {}
        self._states: dict[str, dict[str, Any]] = {}
        self._stage: str | None = None  # within a `fit`: "training", or "ending"
        self._is_resuming = False

    def save(self) -> dict[str, Any]:
        return {"stage": self._stage, "states": self._states | self._read("best_weights")}

    def load(self, saved: dict[str, Any]) -> None:
        self._stage, self._states, self._running = saved["stage"], saved["states"], {}

    def on_new_membership(self) -> None:
        self.load(self.save())
        self._is_resuming = True

    def begin_fit(self, callbacks: Callbacks) -> None:
        """Restores what a callback keeps from one `fit` to the next, before Keras resets it."""
        if self._is_resuming:
            self._write(callbacks)

    def begin_epoch(self, callbacks: Callbacks) -> None:
        if self._is_resuming and self._stage == "training":
            self._write(callbacks)
        self._running, self._stage, self._is_resuming = callbacks, "training", False

    def end_epoch(self, group: Group | None, *, is_last: bool) -> None:
        """Gathers every rank's states, since only rank 0 may have a `ModelCheckpoint`."""
        if is_last:
            self._stage = "ending"
        for theirs in [] if group is None else group.all_gather_object(self._read()):
            self._states = self._states | theirs

    def end_fit(self, callbacks: Callbacks) -> None:
        if not self._is_resuming:
            self._stage = None
        # A `fit` that was interrupted after its last epoch has yet to restore the best weights.
        elif self._stage == "ending" and callbacks.keys() & self._states.keys():
            self._write(callbacks)
            self._stage = None

    def _read(self, *more: str) -> dict[str, dict[str, Any]]:
        return {
            key: {name: vars(x)[name] for name in (*_NUMBERS, *more) if name in vars(x)}
            for key, x in self._running.items()
        }

    def _write(self, callbacks: Callbacks) -> None:
        for key, callback in callbacks.items():
            for name, value in self._states.get(key, {}).items():
                setattr(callback, name, value)
