"""The shards that one rank holds: its own at the last commit, and backups of other ranks'.

A *shard* is one rank's parts of all tensors at one commit. A commit takes three steps:

1. Each rank sends its parts to a rank on another host, which keeps its earlier backups meanwhile.
2. A barrier. Only now is the commit sure to outlive a host.
3. Each rank copies the other fields, and its own parts over the last ones.

So whichever commit is the newest among the survivors, they hold all of its shards.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

from kungfu import Group, wait_all
from kungfu._core import Handle, core_of
from kungfu.elastic._snapshots._arrays import ArrayBuffer, ArraySpec, spec_of

_NAME = "kungfu shards"

Offsets = tuple[int, ...]
# By the tensor's key, where this rank's part of it begins, and that part.
Parts = dict[str, tuple[Offsets, Any]]


class Shard(NamedTuple):
    """One rank's parts, side by side in a buffer."""

    places: list[tuple[str, Offsets]]  # of each array in the buffer
    buffer: ArrayBuffer


class ShardStore:
    """Shards by their commit's label and their owner, who is a rank of that commit's membership."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, int], Shard] = {}
        self._spare: list[ArrayBuffer] = []  # for the next backups
        self._backups: tuple[Group, list[tuple[int, int, int]]] | None = None

    @contextmanager
    def committing(self, group: Group, label: str, parts: Parts, backs_up: bool) -> Iterator[None]:
        """Makes the three steps. The block copies the other fields."""
        rank, tensors = group.rank(), [tensor for _, tensor in parts.values()]
        places = [(key, offsets) for key, (offsets, _) in parts.items()]
        specs: list[Any] = list(map(spec_of, tensors))

        def keep_own(buffer: ArrayBuffer) -> None:
            buffer.lay_out(specs)
            buffer.copy_from(tensors)
            self.held[label, rank] = Shard(places, buffer)

        if backs_up:
            if self._backups is None or self._backups[0] is not group:
                everyone = range(group.size())
                self._backups = group, _plan_copies(group, [[r] for r in everyone], everyone)
            try:
                self._copy(group, label, self._backups[1], {rank: (places, specs, tensors)})
            except Exception:
                keep_own(ArrayBuffer())  # Another rank may have passed the barrier.
                raise
        yield
        old = [self.held.pop(key) for key in list(self.held) if key[0] != label]
        # No more than the next commit needs, since a change of membership leaves others.
        self._spare = [shard.buffer for shard in old[: len(self.held) + 1]]
        del old
        keep_own(self._spare.pop() if self._spare else ArrayBuffer())

    def holders(self, group: Group, label: str) -> list[list[int]]:
        """For each of the commit's shards, the ranks that hold it. Every rank calls it."""
        found: list[list[int]] = [[] for _ in range(count_shards(label))]
        own = [owner for each, owner in self.held if each == label]
        for rank, owners in enumerate(group.all_gather_object(own)):
            for owner in owners:
                found[owner].append(rank)
        return found

    def spread(
        self, group: Group, label: str, holders: list[list[int]], stayers: Sequence[int]
    ) -> None:
        """Gives the ranks that stay each shard on two hosts. Every rank calls it."""
        if copies := _plan_copies(group, holders, stayers):
            contents = {
                owner: (places, buffer.specs, list(map(buffer.stored, range(len(places)))))
                for (each, owner), (places, buffer) in self.held.items()
                if each == label
            }
            self._copy(group, label, copies, contents)

    def _copy(
        self,
        group: Group,
        label: str,
        copies: list[tuple[int, int, int]],
        contents: dict[int, tuple[Any, list[ArraySpec], list[Any]]],
    ) -> None:
        """Makes the copies, and returns once every rank has. A shard is held only when whole."""
        handles: list[Handle[Any]] = []
        arriving = {}
        for owner, sender, receiver in copies:
            if sender == group.rank():
                *header, tensors = contents[owner]
                handles.append(group.send_object_async(header, receiver, name=_NAME))
                handles += [group.send_async(x, receiver, name=_NAME) for x in tensors]
        for owner, sender, receiver in copies:
            if receiver == group.rank():
                places, specs = group.recv_object(sender, name=_NAME)
                (buffer := self._spare.pop() if self._spare else ArrayBuffer()).lay_out(specs)
                outs = map(buffer.stored, range(len(specs)))
                handles += [group.recv_async(sender, name=_NAME, out=out) for out in outs]
                arriving[label, owner] = Shard(places, buffer)
        wait_all(handles)
        self.held |= arriving
        group.barrier()


def make_label(token: str, count: int) -> str:
    """Names a commit's shards. Part of the checkpoint format."""
    return f"{token}-{count}"


def count_shards(label: str) -> int:
    return int(label.rpartition("-")[2])


def _plan_copies(
    group: Group, holders: list[list[int]], stayers: Sequence[int]
) -> list[tuple[int, int, int]]:
    """Each (owner, sender, receiver) that puts a shard on two hosts, or on one host in two ranks.

    Receivers take turns, host by host from the largest, so that they get equally many.
    """
    hosts, by_host = core_of(group).layout.hosts, dict[Hashable, list[int]]()
    for rank in stayers:
        by_host.setdefault(hosts[rank], []).append(rank)
    order = [rank for ranks in sorted(by_host.values(), key=len, reverse=True) for rank in ranks]
    site = {rank: hosts[rank] if len(by_host) > 1 else rank for rank in order}
    place = {rank: number for number, rank in enumerate(order)}
    turns, copies = cycle(order), []
    for owner in sorted(range(len(holders)), key=lambda x: place.get(holders[x][0], -1)):
        sites = {site[rank] for rank in holders[owner] if rank in site}
        while len(sites) < min(2, len(order)):
            receiver = next(rank for rank in turns if site[rank] not in sites)
            copies.append((owner, holders[owner][0], receiver))
            sites.add(site[receiver])
    return copies
