"""The newest checkpoint that an elastic job knows of, kept in its membership record.

That outlives the workers and their hosts, so those that are left, or that start over, cannot train
from an older point unawares. A job of fixed size loses no host, and keeps no such note.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kungfu._core.membership import Worker, own_worker
from kungfu.cluster import RendezvousError, StoreError
from kungfu.cluster.membership import Checkpointed, CheckpointEntry
from kungfu.native import KungFuError

# Hosts may spell a State's folder differently, but all make their States in the same order.
_ordinals = itertools.count()


class KnownCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self._key, self._number = folder, str(next(_ordinals)), -1
        self._worker: Worker | None = None
        # A spawned loader runs the script's top level again, and is no worker.
        try:
            self._worker = own_worker()
        except RendezvousError as error:
            if isinstance(error, StoreError):
                raise
        if self._worker is not None:
            # A script that starts over may skip the States that it had finished with.
            for key, known in self._worker.member.record.checkpoints.items():
                if known.folder == str(folder):
                    self._key = key

    @property
    def job(self) -> int | None:
        """A positive number that all workers of the job share, whenever they start."""
        return None if self._worker is None else int(self._worker.member.record.token, 16) + 1

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Around the first look at the folder. If that fails, nobody knows what it holds."""
        try:
            yield
        except OSError as error:
            if self._worker is not None:
                self._worker.report_error(error, is_fatal=True)
            raise

    def note(self, number: int, *, is_fallback: bool = False) -> None:
        """This rank has seen `number`, or -1 for none. With `is_fallback`, newer are damaged."""
        self._number = number
        if (worker := self._worker) is None or not worker.has_state:
            return
        known = worker.member.record.checkpoints.get(self._key)
        if known is None or known.number < number or is_fallback:
            newest = CheckpointEntry(number, worker.place[0], str(self.folder))
            worker.member.apply(Checkpointed(self._key, newest, is_fallback))

    def renew(self) -> None:
        """For a State that trains again after `forget`."""
        if self._worker is not None and self._key not in self._worker.member.record.checkpoints:
            self.note(self._number)

    def check(self, newest: int) -> None:
        """Raises if the job knows of a checkpoint after `newest`, which the ranks can reach."""
        if self._worker is None:
            return
        known = self._worker.member.record.checkpoints.get(self._key)
        if known is not None and known.number > newest:
            raise KungFuError(
                f"The job cannot resume: its newest checkpoint, of commit {known.number}, is in "
                f"{known.folder} on {known.host}, and no worker that is left can read it. Start "
                "the job again with that host, or copy the file to a folder of the others."
            )

    def forget(self) -> None:
        if self._worker is not None and self._key in self._worker.member.record.checkpoints:
            self._worker.member.apply(Checkpointed(self._key, None))
