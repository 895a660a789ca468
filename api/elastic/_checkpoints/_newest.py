"""The newest checkpoint that an elastic job knows of, kept in its membership record.

That outlives the workers and their hosts, so those that are left, or that start over, cannot train
from an older point unawares. A job of fixed size loses no host, and keeps no such note.
"""

import itertools
from pathlib import Path

from kungfu._core.membership import ElasticWorker, current_worker
from kungfu.cluster import RendezvousError, StoreError
from kungfu.cluster.membership import Checkpointed, CheckpointEntry
from kungfu.native import KungFuError

# Hosts may spell a State's folder differently, but all make their States in the same order.
_ordinals = itertools.count()


class NewestCheckpoint:
    """Reads and updates one State's entry in the record."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._key, self._number = folder, str(next(_ordinals)), -1
        self.worker: ElasticWorker | None = None
        # A spawned loader runs the script's top level again, and is no worker.
        try:
            self.worker = current_worker()
        except RendezvousError as error:
            if isinstance(error, StoreError):
                raise
        if self.worker is not None:
            # A script that starts over may skip the States that it had finished with.
            for key, known in self.worker.member.record.checkpoints.items():
                if known.folder == str(folder):
                    self._key = key

    def note(self, number: int, *, is_fallback: bool = False) -> None:
        """Records a checkpoint, or -1 for none. With `is_fallback`, newer ones are damaged."""
        self._number = number
        if (worker := self.worker) is None or not worker.has_state:
            return
        known = self._entry()
        if known is None or known.number < number or is_fallback:
            newest = CheckpointEntry(number, worker.endpoint[0], str(self.folder))
            worker.member.apply(Checkpointed(self._key, newest, is_fallback))

    def renew(self) -> None:
        """Puts the entry back for a State that trains again after `forget`."""
        if self._entry() is None:
            self.note(self._number)

    def check(self, newest: int) -> None:
        """Raises if the job knows of a checkpoint after `newest`, which the ranks can reach."""
        if (known := self._entry()) is not None and known.number > newest:
            raise KungFuError(
                f"The job cannot resume: its newest checkpoint, of commit {known.number}, is in "
                f"{known.folder} on {known.host}, and no worker that is left can read it. Start "
                "the job again with that host, or copy the file to a folder of the others."
            )

    def forget(self) -> None:
        """Removes the entry, once the training function has returned."""
        if self.worker is not None and self._entry() is not None:
            self.worker.member.apply(Checkpointed(self._key, None))

    def _entry(self) -> CheckpointEntry | None:
        return None if self.worker is None else self.worker.member.record.checkpoints.get(self._key)
