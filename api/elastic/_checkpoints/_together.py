"""The ranks write or read one checkpoint together. Whatever goes wrong on one is raised on all.

Each shard has a file of its own, which a rank that holds it writes. The checkpoint's own file names
them, and is written last, so a checkpoint that exists is whole.
"""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kungfu import Group, KungFuError
from kungfu.elastic._checkpoints._file import (
    Section,
    read_file,
    read_shard,
    section_of,
    sections_of,
    write_file,
)
from kungfu.elastic._checkpoints._folder import CheckpointFolder
from kungfu.elastic._shards._bound import label_of
from kungfu.elastic._shards._store import Shard, ShardStore, count_shards
from kungfu.elastic._snapshots._snapshot import SnapshotSet
from kungfu.native.formatting import name_ranks
from kungfu.transport.threads import complete, complete_on_thread

_LABEL = "[0-9a-f]{1,32}-[0-9]{1,5}"
_SHARD = re.compile(rf"commit-([0-9]+)\.({_LABEL})\.([0-9]+)\.shard")
# What `atomic_write` leaves of one if its process is killed.
_TEMPORARY = ".commit-*.*-*.tmp"

Shards = dict[tuple[str, int], Shard]


class CheckpointWrite:
    """One write. It begins on a thread, which `future` stands for, and ends with `complete`."""

    def __init__(
        self,
        folder: CheckpointFolder,
        job: int,
        group: Group | None,
        commit: SnapshotSet,
        label: str | None,
        store: ShardStore,
    ) -> None:
        self._folder, self._label, self.number = folder, label, commit.number
        self._locking, self._kept = Future[None](), list[int]()
        is_first = group is None or group.rank() == 0
        self._sections = sections_of(commit) if is_first else []
        self._shards: dict[Path, Section] = {}
        buffers = [each.buffer for each in commit.stored if is_first]
        self._has_shards, self._new_paths = threading.Event(), list[Path]()
        if group is not None and label is not None:
            # Copied, since later commits may come before it is their turn.
            self._sections, buffers = [(header, x.copy()) for header, x in self._sections], []
            for owner, ranks in enumerate(store.holders(group, label)):
                if _choose(owner, ranks) == group.rank():
                    path = folder.path / f"commit-{self.number:010}.{label}.{owner}.shard"
                    self._shards[path] = section_of(shard := store.held[label, owner])
                    buffers.append(shard.buffer)
        self.future: Future[None] = Future()
        for buffer in buffers:
            buffer.reader = self.future
        if is_first or label:
            # Not on the thread: a child that is forked meanwhile would not know to close it.
            complete(self._locking, partial(folder.lock, job))
            complete_on_thread(self.future, partial(self._write, group), "kungfu-checkpoint")
        else:
            self.future.set_result(None)

    def await_shards(self, group: Group | None) -> None:
        """Has the ranks meet, so that a frozen one is blamed, and not the one that awaits it."""
        if group is not None and self._label is not None:
            self._has_shards.wait()
            group.barrier()

    def complete(self, group: Group | None) -> None:
        try:
            on_all_ranks(group, self.future.result)
        except OSError:
            for path in self._new_paths:  # They may be what fills the disk.
                path.unlink(missing_ok=True)
            raise
        if group is not None and self._label is not None:
            kept = on_all_ranks(group, self._write_own_file)[0]
            on_all_ranks(group, partial(self._prune_shards, kept))

    def _write(self, group: Group | None) -> None:
        is_whole = False
        try:
            self._locking.result()
            self._folder.refuse_newer(self.number)
            # The files of a write that is repeated may be those of a checkpoint.
            self._new_paths = [path for path in self._shards if not path.exists()]
            for path in list(self._shards):
                write_file(path, self.number, [self._shards.pop(path)])
            is_whole = True
        finally:
            self._has_shards.set()
            if group is not None and self._label is not None:
                is_whole = self._report(group, is_whole)
        # With shards, `complete` tries again: an error here must not make it delete them.
        with suppress(OSError) if self._label else nullcontext():
            if is_whole:
                self._write_own_file()

    def _report(self, group: Group, is_whole: bool) -> bool:
        """Whether rank 0 has heard in time that all shards are written. If not, `complete` will."""
        name = f"kungfu checkpoint {self._label}"
        with suppress(KungFuError):
            if group.rank():
                group.send(is_whole, 0, name=name)
            else:
                others = [group.recv(rank, name=name) for rank in range(1, group.size())]
                return is_whole and all(others)
        return False

    def _write_own_file(self) -> list[int]:
        """On rank 0, once. Returns the numbers of the checkpoints that are kept."""
        if self._sections:
            self._kept, self._sections = self._folder.write(self.number, self._sections), []
        return self._kept

    def _prune_shards(self, kept: list[int]) -> None:
        for path, number, label, _ in _list_shards(self._folder.path):
            is_replaced = number == self.number and label != self._label
            if is_replaced or (number < self.number and number not in kept):
                path.unlink(missing_ok=True)
        for path in self._folder.path.glob(_TEMPORARY):
            path.unlink(missing_ok=True)


def read_whole(path: Path) -> tuple[SnapshotSet, Shards]:
    """Reads a checkpoint and opens all of its shards, in this process alone."""
    commit = read_file(path)
    return commit, read_shards(None, path.parent, commit.number, label_of(commit))


def read_shards(group: Group | None, folder: Path, number: int, label: str | None) -> Shards:
    """Opens this rank's share of a checkpoint's shards. Each rank looks in its own `folder`."""
    if label is None:
        return {}
    if not re.fullmatch(_LABEL, str(label)):
        raise KungFuError(f"KungFu did not write the checkpoint of commit {number} in {folder}.")
    paths: dict[int, Path] = {}
    shards: Shards = {}

    def find() -> list[int]:
        for path, *which, owner in _list_shards(folder):
            if which == [number, label]:
                paths[owner] = path
        return list(paths)

    def read() -> None:
        for owner, path in paths.items():
            if group is None or _choose(owner, finders[owner]) == group.rank():
                shards[label, owner] = read_shard(path)

    finders: dict[int, list[int]] = {}
    for rank, owners in enumerate(on_all_ranks(group, find)):
        for owner in owners:
            finders.setdefault(owner, []).append(rank)
    if missing := [owner for owner in range(count_shards(label)) if owner not in finders]:
        raise FileNotFoundError(
            f"The checkpoint of commit {number} lacks the shards of {name_ranks(missing)}. Each "
            f"host wrote its own to {folder}: copy commit-{number:010}.*.shard from all of them, "
            "and use a folder that they share."
        )
    on_all_ranks(group, read)
    return shards


def on_all_ranks(
    group: Group | None, action: Callable[[], Any], is_acting: bool = True
) -> list[Any]:
    """Gathers what `action` returns on the ranks that act. If it raises on any, all raise that."""
    if group is None:
        return [action()]
    result, own = None, None
    try:
        result = action() if is_acting else None
    except (KungFuError, OSError, ValueError) as error:
        own = error
    outcomes = group.all_gather_object((result, own))
    for rank, (_, failure) in enumerate(outcomes):
        if own is not None and rank == group.rank():
            raise own
        if failure is not None:
            failure.add_note(f"That happened on rank {rank}.")
            raise failure
    return [each for each, _ in outcomes]


def _choose(owner: int, ranks: list[int]) -> int:
    """Which of the ranks that could takes care of a shard."""
    return owner if owner in ranks else ranks[owner % len(ranks)]


def _list_shards(folder: Path) -> list[tuple[Path, int, str, int]]:
    """Each file of a shard, with its commit, label and owner."""
    matches = ((path, _SHARD.fullmatch(path.name)) for path in folder.iterdir())
    return [(path, int(x[1]), x[2], int(x[3])) for path, x in matches if x]
