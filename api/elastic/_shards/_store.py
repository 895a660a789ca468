"""The shards that one rank holds: its own at the last commit, and backups of other ranks'.

A *shard* is one rank's parts of all tensors at one commit. A commit takes three steps:

1. Once all have come, each rank sends its parts to a rank on another host, which keeps its
   earlier backups meanwhile.
2. A barrier. Only now is the commit sure to outlive a host.
3. Each rank copies the other fields, and its own parts over the last ones.

So whichever commit is the newest among the survivors, they hold all of its shards.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

from kungfu import Group
from kungfu._core import core_of
from kungfu.elastic._snapshots._arrays import ArrayBuffer, spec_of
from kungfu.elastic._transfers import Transfers

Offsets = tuple[int, ...]
# By the tensor's key, where this rank's part of it begins, and that part.
Parts = dict[str, tuple[Offsets, Any]]
# The places, specs and tensors of a shard.
_Contents = tuple[list[tuple[str, Offsets]], list[Any], list[Any]]


class Shard(NamedTuple):
    """One rank's parts, side by side in a buffer."""

    places: list[tuple[str, Offsets]]  # of each array in the buffer
    buffer: ArrayBuffer

    def tensors(self) -> list[Any]:
        return list(map(self.buffer.stored, range(len(self.places))))


class ShardStore:
    """Shards by their commit's label and their owner, who is a rank of that commit's membership."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, int], Shard] = {}
        self._spare: list[ArrayBuffer] = []  # for the next backups
        self._backups: tuple[Group, list[tuple[int, int, int]]] | None = None

    @contextmanager
    def committing(self, group: Group, label: str, parts: Parts, backs_up: bool) -> Iterator[None]:
        """Makes the three steps. The block copies the other fields."""
        own = _contents(parts)
        try:
            self._back_up(group, label, own, backs_up)
        except Exception:
            self._keep(group, label, own)  # Another rank may have passed the barrier.
            raise
        yield
        old = [self.held.pop(key).buffer for key in list(self.held) if key[0] != label]
        # No more than the next commit needs, since a change of membership leaves others.
        self._spare = old[: len(self.held) + 1]
        del old
        self._keep(group, label, own)

    def add(self, group: Group, label: str, parts: Parts, backs_up: bool, last: str | None) -> None:
        """Holds shards beside those of the `last` commit. Every rank calls it."""
        self.held = {key: shard for key, shard in self.held.items() if key[0] == last}
        self._keep(group, label, own := _contents(parts))
        self._back_up(group, label, own, backs_up)

    def _back_up(self, group: Group, label: str, own: _Contents, backs_up: bool) -> None:
        if backs_up:
            if self._backups is None or self._backups[0] is not group:
                everyone = range(group.size())
                self._backups = group, _plan_copies(group, [[r] for r in everyone], everyone)
            self._copy(group, label, self._backups[1], {group.rank(): own})

    def _keep(self, group: Group, label: str, own: _Contents) -> None:
        places, specs, tensors = own
        (buffer := self._spare.pop() if self._spare else ArrayBuffer()).lay_out(specs)
        buffer.copy_from(tensors)
        self.held[label, group.rank()] = Shard(places, buffer)

    def shards_of(self, label: str) -> dict[int, Shard]:
        """Those that this rank holds of one commit, by owner."""
        return {owner: shard for (each, owner), shard in self.held.items() if each == label}

    def holders(self, group: Group, label: str) -> list[list[int]]:
        """For each of the commit's shards, the ranks that hold it. Every rank calls it."""
        found: list[list[int]] = [[] for _ in range(count_shards(label))]
        own = list(self.shards_of(label))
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
                owner: (shard.places, shard.buffer.specs, shard.tensors())
                for owner, shard in self.shards_of(label).items()
            }
            self._copy(group, label, copies, contents)

    def _copy(
        self,
        group: Group,
        label: str,
        copies: list[tuple[int, int, int]],
        contents: dict[int, _Contents],
    ) -> None:
        """Makes the copies, and returns once every rank has. A shard is held only when whole."""
        sent = [(owner, receiver) for owner, sender, receiver in copies if sender == group.rank()]
        coming = [(owner, sender) for owner, sender, receiver in copies if receiver == group.rank()]
        headers, arrays, arriving = Transfers(group, "layout", 0.4), Transfers(group, "shard"), {}
        group.barrier()
        for _, sender in coming:
            headers.receive_object(sender)
        for owner, receiver in sent:
            *header, tensors = contents[owner]
            headers.send_object(header, receiver)
            for tensor in tensors:
                arrays.send(tensor, receiver)
        for (owner, sender), (places, specs) in zip(coming, headers.wait(), strict=False):
            (buffer := self._spare.pop() if self._spare else ArrayBuffer()).lay_out(specs)
            for index in range(len(specs)):
                arrays.receive(buffer.stored(index), sender)
            arriving[label, owner] = Shard(places, buffer)
        arrays.wait()
        self.held |= arriving
        group.barrier()


def make_label(token: str, count: int) -> str:
    """Names a commit's `count` shards, with a token in hex. Part of the checkpoint format."""
    return f"{token}-{count}"


def count_shards(label: str) -> int:
    return int(label.rpartition("-")[2])


def _contents(parts: Parts) -> _Contents:
    tensors = [tensor for _, tensor in parts.values()]
    return [(key, x) for key, (x, _) in parts.items()], list(map(spec_of, tensors)), tensors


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
