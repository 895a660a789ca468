"""Fills a rank's parts of tensors from shards that were cut for any other layout."""

import math
from typing import Any, NamedTuple

from kungfu import Group
from kungfu.elastic._shards._store import Offsets, Parts, ShardStore
from kungfu.elastic._transfers import Transfers


class _Box(NamedTuple):
    """A block of a tensor."""

    offsets: Offsets
    shape: tuple[int, ...]

    def overlap(self, other: "_Box") -> "_Box":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return _Box(starts, tuple(max(end - start, 0) for start, end in zip(starts, ends)))  # noqa: B905

    def within(self, tensor: Any, offsets: Offsets) -> Any:
        """This block of a part that begins at `offsets`."""
        return tensor[
            tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, offsets, strict=True))
        ]


def fill_parts(group: Group | None, store: ShardStore, label: str, parts: Parts) -> None:
    """Every rank of `group` calls it. With no group, this process holds all shards."""
    rank = 0 if group is None else group.rank()
    own = store.shards_of(label)
    listed = [
        (key, _Box(offsets, spec.shape), owner, index)
        for owner, (places, buffer) in own.items()
        for index, ((key, offsets), spec) in enumerate(zip(places, buffer.specs, strict=True))
    ]
    listings = [listed] if group is None else group.all_gather_object(listed)
    # The nearest holder of each box: this rank, or else the next after it, to spread the load.
    boxes: dict[str, dict[_Box, tuple[int, int, int]]] = {}
    for holder in (*range(rank, len(listings)), *range(rank)):
        for key, box, owner, index in listings[holder]:
            boxes.setdefault(key, {}).setdefault(box, (holder, owner, index))

    def block_of(owner: int, index: int, box: _Box) -> Any:
        return box.within(own[owner].buffer.stored(index), own[owner].places[index][1])

    requests: list[tuple[int, int, int, _Box]] = []
    outs = []
    for key, (offsets, tensor) in parts.items():
        wanted, missing = _Box(offsets, tuple(tensor.shape)), tensor.numel()
        for box, source in boxes.get(key, {}).items():
            if count := math.prod((common := wanted.overlap(box)).shape):
                requests.append((*source, common))
                outs.append(common.within(tensor, offsets))
                missing -= count
        if missing:
            raise ValueError(
                f"The saved shards of {key} do not make up one tensor. Every rank must bind the "
                "same model, with a tensor of one name laid out alike on all."
            )
    remote = []
    for (holder, owner, index, box), out in zip(requests, outs, strict=True):
        if holder == rank:
            out.copy_(block_of(owner, index, box))
        else:
            remote.append((out, holder))
    if group is not None:
        transfers = Transfers(group, "resharding")
        for asker, asked in enumerate(group.all_gather_object(requests)):
            for holder, *block in asked:
                if holder == rank != asker:
                    transfers.send(block_of(*block), asker)
        for out, holder in remote:
            transfers.receive(out, holder)
        transfers.wait()
