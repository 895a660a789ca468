"""`-auto-recover`: a job with a stuck batch or a failed worker is started again, on every host."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence

from kungfu.cli.flags._options import Options
from kungfu.cli.job._blame import Verdict
from kungfu.cli.store._client import StoreClient
from kungfu.cluster import StoreError
from kungfu.cluster.rendezvous import TrainingProgress, read_progress
from kungfu.native.formatting import name_ranks

_EPOCH_FLAGS = ("--n-epochs", "--num-epochs")
# A script that fails before it finishes one epoch will do so every time.
MOST_FRUITLESS_RESTARTS = 3
_KILLED = 128  # plus the signal


def _epoch_counts(arguments: Sequence[str]) -> Iterator[tuple[int, str, int]]:
    """For each number of epochs: its word's index, what comes before it there, and the number."""
    for index, word in enumerate(arguments):
        name, equals, count = word.partition("=")
        if not equals:
            index, count = index + 1, "".join(arguments[index + 1 : index + 2])
        if name in _EPOCH_FLAGS and count.isascii() and count.isdigit():
            yield index, f"{name}=" if equals else "", int(count)


def arguments_after(arguments: Sequence[str], epochs: int) -> list[str]:
    """The command line for a restart, once `epochs` of those that `arguments` ask for are done."""
    words = list(arguments)
    for index, prefix, count in _epoch_counts(arguments):
        words[index] = f"{prefix}{max(count - epochs, 0)}"
    return [*words, "--restart", "1"]


class History:
    """The starts of a job so far."""

    def __init__(self) -> None:
        self.restarts = 0
        self.fruitless = 0
        self.epochs = 0

    def record(self, epochs: int) -> None:
        self.restarts += 1
        self.fruitless = 1 if epochs else self.fruitless + 1
        self.epochs += epochs


class Watchdog:
    """Runs in the first launcher, and reads the progress of every host's ranks."""

    def __init__(
        self, options: Options, store: StoreClient, run: str, on_stall: Callable[[str], None]
    ) -> None:
        self._options = options
        self._store = store
        self._run = run
        self._progress = [TrainingProgress()] * options.size
        self._task = asyncio.create_task(self._watch(on_stall))

    def stop(self) -> None:
        self._task.cancel()

    async def judge(self, verdict: Verdict, history: History) -> Verdict:
        """Turns a failure into a restart, or says why not."""
        if verdict.status == 0:
            return verdict
        size, limit = self._options.size, self._options.reset_limit
        last = await self._store.attempt(lambda store: read_progress(store, self._run, size), 2.0)
        progress = last or self._progress
        epochs = min(rank.epochs for rank in progress)
        is_done = any(count <= epochs for *_, count in _epoch_counts(self._options.arguments))
        if all(rank.finished for rank in progress):
            reason = "training had ended"
        elif is_done and epochs and verdict.status < _KILLED:
            # With no epoch to run, a restart would pass over the code that failed, and exit 0.
            reason = "no epoch is left"
        elif limit is not None and history.restarts >= limit:
            reason = f"-reset-limit is {limit}"
        elif not epochs and history.fruitless >= MOST_FRUITLESS_RESTARTS:
            reason = f"{history.fruitless} restarts in a row finished no epoch"
        else:
            return verdict._replace(restart_after=epochs)
        return Verdict(verdict.status, f"{verdict.message}. No restart: {reason}")

    async def _watch(self, on_stall: Callable[[str], None]) -> None:
        """Counts its own turns, not time, so that Ctrl-Z is not held against a batch."""
        limit, size = self._options.auto_recover, self._options.size
        turn, ages = min(max(limit / 10, 0.01), 1.0), [0.0] * size
        while not (stuck := [rank for rank, age in enumerate(ages) if age > limit]):
            await asyncio.sleep(turn)
            with contextlib.suppress(StoreError):
                now = await self._store.submit(lambda store: read_progress(store, self._run, size))
                ages = [
                    age + turn if new.in_batch and new == old else 0.0
                    for age, old, new in zip(ages, self._progress, now, strict=True)
                ]
                self._progress = now
        on_stall(f"a batch of {name_ranks(stuck)} took over {limit:g}s (-auto-recover)")
