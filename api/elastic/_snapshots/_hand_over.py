"""Makes a snapshot on every rank equal to the source's, by moving only what differs.

Ranks compare the checksums of each chunk of their buffers. A survivor usually has every chunk,
and a newcomer those of weights that it has loaded and training has not changed. A chunk comes from
any rank that has it, or by broadcast if most lack it.

An optimizer's state is *late*: a newcomer gets it during its first forward and backward passes.
It gets nothing before it joins, since each step changes every trained weight and moment.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kungfu import Group
from kungfu.elastic._snapshots._chunks import chunks_of, span_of
from kungfu.elastic._snapshots._outline import mutable_parts
from kungfu.elastic._snapshots._snapshot import Snapshot
from kungfu.elastic._transfers import Transfers
from kungfu.transport.threads import complete_on_thread


class _Offer(NamedTuple):
    """What the source tells the others of its snapshot."""

    header: bytes
    nbytes: int
    checksums: list[int]
    late_arrays: list[int]
    late_chunks: list[bool]  # those that hold nothing else


class HandOver:
    """One snapshot's hand-over. It may stay open until the membership's first commit."""

    def __init__(self, group: Group, source: int, snapshot: Snapshot) -> None:
        self._group, self._source, self._snapshot = group, source, snapshot
        self.has_received = False
        self.on_arrival: Callable[[], None] = lambda: None  # for the script's thread
        self._late = Transfers(group, "late state")
        self._filling: Future[None] | None = None
        self._undo: list[Callable[[], None]] = []

    @property
    def is_arriving(self) -> bool:
        return self._filling is not None

    def run(
        self,
        note: Any = None,
        *,
        has_newcomers: bool = False,
        may_be_late: bool = False,
        is_wanted: bool = True,
    ) -> Any:
        """Every rank calls it, with a snapshot of its fields. Returns the source's `note`."""
        group, snapshot = self._group, self._snapshot
        is_source = group.rank() == self._source
        takes_part = is_source or is_wanted
        own = snapshot.checksums() if takes_part else []
        made = (_make_offer(snapshot, own, has_newcomers), note) if is_source else None
        offer, note = group.broadcast_object(made, root=self._source)
        lacks = [own[n : n + 1] != [checksum] for n, checksum in enumerate(offer.checksums)]
        # The script may have other names for tensors that this rank has already.
        is_patient = may_be_late and bool(offer.late_arrays) and not _late_arrays(snapshot)
        if takes_part and not is_source:
            self._adopt_header(offer.header, lacks)
        if lacks:
            self._move(offer, group.all_gather(np.array([takes_part, is_patient, *lacks])))
        return note

    def fill_in_background(self, late: list[int]) -> None:
        """Fills the late tensors as they come. The snapshot has been loaded, and taken again."""
        buffer, source, filling = self._snapshot.buffer, self._snapshot.source, Future[None]()

        def fill() -> None:
            self._late.wait()
            for index in late:
                buffer.copy_to(index, source.arrays[index])

        def arrive() -> None:
            filling.result()
            self.on_arrival()

        self._filling = filling
        complete_on_thread(filling, fill, "kungfu-hand-over")
        self._undo = [x.hold_back(arrive) for x in source.adapters.values() if x.late_tensors()]

    def finish(self) -> None:
        """Waits until the buffer is whole, and no other rank is reading it."""
        if self._filling is not None:
            self._filling.result()
        self._late.wait()
        self.abandon()

    def abandon(self) -> None:
        """For when the group has closed. The next hand-over finds what is missing."""
        if self._filling is not None:
            self._filling.exception()
        for undo in self._undo:
            undo()
        self._late.handles, self._undo, self._filling = [], [], None

    def _adopt_header(self, header: bytes, lacks: list[bool]) -> None:
        """Lays the buffer out as the source's, and keeps the chunks that are right."""
        snapshot, buffer = self._snapshot, self._snapshot.buffer
        arrays, data = snapshot.source.arrays, buffer.data
        before = list(zip(buffer.specs, buffer.starts, strict=False))
        snapshot.read_header(header)
        if not np.may_share_memory(data, buffer.data):
            for chunk in np.flatnonzero(np.logical_not(lacks)).tolist():
                buffer.data[span_of(chunk, 1)] = data[span_of(chunk, 1)]
        for index, place in enumerate(zip(buffer.specs, buffer.starts, strict=False)):
            if [place] == before[index : index + 1] and not any(
                lacks[chunks_of(snapshot.buffer, index)]
            ):
                snapshot.unchanged[index] = arrays[index]
        self.has_received = any(lacks)

    def _move(self, offer: _Offer, table: NDArray[np.bool_]) -> None:
        """Moves each run of chunks that the same ranks lack."""
        group, rank, whole = self._group, self._group.rank(), self._snapshot.buffer.data
        takes_part, is_patient, lacks = table[:, 0], table[:, 1], table[:, 2:]
        now, has_broadcast = Transfers(group, "state"), False
        pairs: list[tuple[int, int, slice, bool]] = []
        kinds = [(x.tobytes(), late) for x, late in zip(lacks.T, offer.late_chunks, strict=True)]
        for (_, is_late), run in groupby(range(len(kinds)), kinds.__getitem__):
            first, *rest = run
            targets = np.flatnonzero(takes_part & lacks[:, first]).tolist()
            holders = np.flatnonzero(takes_part & ~lacks[:, first]).tolist()
            span = span_of(first, 1 + len(rest))
            if len(targets) > len(holders):
                length = len(range(offer.nbytes)[span])
                data = whole[span] if takes_part[rank] else np.empty(length, np.uint8)
                group.broadcast(data, root=holders[0], out=data)
                has_broadcast = True
            else:
                pairs += [(*pair, span, is_late) for pair in zip(targets, holders, strict=False)]
        if has_broadcast and pairs:
            group.barrier()
        for target, holder, span, is_late in pairs:
            transfers = self._late if is_late and is_patient[target] else now
            if rank == holder:
                transfers.send(whole[span], target)
            elif rank == target:
                transfers.receive(whole[span], holder)
        now.wait()
        if is_patient[rank] and self._late.handles:
            self._snapshot.late = offer.late_arrays


def _make_offer(snapshot: Snapshot, checksums: list[int], has_newcomers: bool) -> _Offer:
    late = _late_arrays(snapshot) if has_newcomers else []
    is_late = np.full(len(checksums), bool(late))
    for index in set(range(len(snapshot.buffer.specs))).difference(late) if late else ():
        is_late[chunks_of(snapshot.buffer, index)] = False
    return _Offer(snapshot.header(), snapshot.buffer.data.size, checksums, late, is_late.tolist())


def _late_arrays(snapshot: Snapshot) -> list[int]:
    """The indices of the late tensors that no other part of the State shares."""
    source = snapshot.source
    late = {id(x) for adapter in source.adapters.values() for x in adapter.late_tensors()}
    parts = mutable_parts(source.outlines) if late else ()
    uses = Counter(part.outline[1] for part in parts if part.tag == "array")
    uses.update(spec.view[0] for spec in source.specs if spec.view)
    return [
        index
        for index, count in uses.items()
        if count == 1 and id(source.arrays[index]) in late and not source.specs[index].view
    ]
