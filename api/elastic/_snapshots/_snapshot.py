"""A copy of some fields, which can be rolled back to, sent to other ranks, or written to a file.

Its header is part of the checkpoint format. It is a msgpack map, whose strings may hold surrogates:

    arrays   a list with each array's `ArraySpec`
    fields   from each field's name to its outline (`_outline`)
    pickled  from each field that holds a pickle to the name of the pickled type
    changes  a map of the attributes of `FieldChanges`
"""

from collections.abc import Collection, Mapping
from typing import Any

import msgpack

from kungfu import KungFuError
from kungfu.elastic._snapshots._adapters import ObjectAdapter
from kungfu.elastic._snapshots._arrays import ArrayBuffer, read_specs
from kungfu.elastic._snapshots._chunks import copy_and_sum
from kungfu.elastic._snapshots._initial_values import FieldChanges, InitialValues
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._references import release_unused

FORMAT = 3  # of checkpoints
_NO_FIELDS = FlatFields({})


class Snapshot:
    """The outlines of some fields, and a copy of their arrays."""

    def __init__(self, initial: InitialValues) -> None:
        self._initial, self.buffer = initial, ArrayBuffer()
        self.outlines: dict[str, Any] = {}
        self.pickled: dict[str, str] = {}
        self.source = _NO_FIELDS  # the script's objects, if it was taken in this process
        self.changes = FieldChanges()  # if it came from another
        self.version = FORMAT  # of the file that it came from
        self._checksums: list[int] | None = None  # of the buffer's chunks, if they are known
        # By index, for the next load: the script's arrays that have the buffer's values already,
        # and the tensors whose values have yet to arrive. Loading copies neither.
        self.unchanged: dict[int, Any] = {}
        self.late: list[int] = []

    @property
    def is_format_1(self) -> bool:
        """That format has no changes, and stores shared memory as copies."""
        return self.version == 1

    def describes(self, source: FlatFields) -> bool:
        """Whether all but the arrays' elements are the same."""
        return source.specs == self.buffer.specs and source.outlines == self.outlines

    def take(self, source: FlatFields, has_values: bool, sums: bool) -> None:
        """With `has_values`, it may keep the buffer as it is. With `sums`, checksums come cheap."""
        if not (has_values and self.describes(source)):
            self._checksums = None
            self.buffer.lay_out(source.specs)
            if sums:
                _, self._checksums = copy_and_sum(self.buffer, source.arrays, to_buffer=True)
            else:
                self.buffer.copy_from(source.arrays)
        self.outlines, self.pickled, self.source = source.outlines, source.pickled, source
        self.unchanged, self.late = {}, []

    def checksums(self) -> list[int]:
        self._checksums = self._checksums or copy_and_sum(self.buffer, [])[1]
        return self._checksums

    def copy_back(self) -> None:
        """Begins a rollback with the plain arrays, so that the same pass gives the checksums."""
        self.unchanged, self._checksums = copy_and_sum(self.buffer, self.source.arrays)

    def header(self) -> bytes:
        """Packs all but the arrays' elements, which are in `buffer.data`."""
        contents = {"fields": self.outlines, "arrays": self.buffer.specs, "pickled": self.pickled}
        contents["changes"] = vars(self._initial.changes(self.source))
        packed: bytes = msgpack.packb(contents, unicode_errors="surrogatepass")
        return packed

    def read_header(self, header: bytes, most_bytes: int | None = None) -> None:
        """Unpacks another process's header. The caller then fills `buffer.data`."""
        contents = msgpack.unpackb(header, unicode_errors="surrogatepass")
        self.outlines, self.pickled = dict(contents["fields"]), dict(contents["pickled"])
        if not all(type(name) is str and name[:1] != "_" for name in self.outlines):
            raise ValueError("one of its fields has a name that no field can have")
        self.changes, self.source = FieldChanges(**contents.get("changes", {})), _NO_FIELDS
        specs = read_specs(contents["arrays"])
        if most_bytes is not None and sum(spec.stored_bytes for spec in specs) > most_bytes:
            raise ValueError("its arrays are larger than the file")
        self._checksums, self.unchanged = None, {}
        self.buffer.lay_out(specs)


class SnapshotSet:
    """All of a State's fields at one commit, in three snapshots by who else gets them."""

    def __init__(self, initial: InitialValues) -> None:
        self.number = -1  # of the commit
        self.is_whole = True  # False while it is being overwritten
        self.shared = Snapshot(initial)  # the plain fields, which all ranks have alike
        self.inherited = Snapshot(initial)  # the per-rank fields that joiners and checkpoints get
        self.own = Snapshot(initial)  # the other per-rank fields
        self.stored = self.shared, self.inherited
        self.snapshots = *self.stored, self.own

    @property
    def pickled(self) -> dict[str, str]:
        return self.shared.pickled | self.inherited.pickled

    @property
    def adapters(self) -> list[ObjectAdapter]:
        return [each for snapshot in self.snapshots for each in snapshot.source.adapters.values()]

    def take(
        self, sources: list[FlatFields], number: int, unchanged: Collection[Snapshot] = ()
    ) -> None:
        """Copies what `flatten` gave. The snapshots in `unchanged` have its arrays' values.

        It overwrites the last commit, and talks to no other rank, so a loss cannot cut it short.
        """
        before = self.number  # A snapshot that is no new commit is for a hand-over.

        def copy() -> None:
            self.is_whole = False
            for snapshot, source in zip(self.snapshots, sources, strict=True):
                snapshot.take(source, snapshot in unchanged, sums=number == before)
            self.number, self.is_whole = number, True

        try:
            copy()
        except BaseException:
            copy()  # The script may catch what a signal's handler has raised, and go on.
            raise
        release_unused()

    def require_whole(self) -> None:
        if not self.is_whole:
            raise KungFuError("The last commit failed while it copied the State, so it is lost.")


def flatten(fields: Mapping[str, Any], per_rank: Mapping[str, bool]) -> list[FlatFields]:
    """The fields for each snapshot of a set. `per_rank` says of some whether they are inherited."""
    groups: dict[bool | None, dict[str, Any]] = {None: {}, True: {}, False: {}}
    for name, value in fields.items():
        groups[per_rank.get(name)][name] = value
    return [FlatFields(group, fields) if group else _NO_FIELDS for group in groups.values()]
