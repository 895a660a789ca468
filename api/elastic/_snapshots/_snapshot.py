"""A copy of some fields, which can be rolled back to, sent to other ranks, or written to a file."""

from collections.abc import Mapping
from typing import Any

import msgpack

from kungfu import Group
from kungfu.elastic._snapshots._adapters import ObjectAdapter
from kungfu.elastic._snapshots._arrays import ArrayBuffer, read_specs
from kungfu.elastic._snapshots._initial_values import FieldChanges, InitialValues
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._references import release_unused

_NO_FIELDS = FlatFields({})


class Snapshot:
    """The outlines of some fields, and a copy of their arrays."""

    def __init__(self, initial: InitialValues) -> None:
        self._initial, self.buffer = initial, ArrayBuffer()
        self.outlines: dict[str, Any] = {}
        self.pickled: dict[str, str] = {}
        self.source = _NO_FIELDS  # the script's objects, if it was taken in this process
        self.changes = FieldChanges()  # if it came from another
        self.is_format_1 = False  # which has no changes, and stores shared memory as copies

    def take(self, source: FlatFields) -> None:
        self.buffer.lay_out(source.specs)
        self.buffer.copy_from(source.arrays)
        self.outlines, self.pickled, self.source = source.outlines, source.pickled, source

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
        self.is_format_1 = "changes" not in contents
        specs = read_specs(contents["arrays"])
        if most_bytes is not None and sum(spec.stored_bytes for spec in specs) > most_bytes:
            raise ValueError("its arrays are larger than the file")
        self.buffer.lay_out(specs)

    def broadcast(self, group: Group, root: int) -> None:
        is_root = group.rank() == root
        header = group.broadcast_object(self.header() if is_root else None, root=root)
        if not is_root:
            self.read_header(header)
        if self.buffer.data.size:
            group.broadcast(self.buffer.data, root=root, out=self.buffer.data)


class SnapshotSet:
    """All of a State's fields at one commit, in three snapshots by who else gets them."""

    def __init__(self, initial: InitialValues) -> None:
        self.number = -1  # of the commit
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

    def take(self, fields: Mapping[str, Any], per_rank: Mapping[str, bool]) -> None:
        """Copies `fields`. `per_rank` says of each per-rank field whether it is inherited."""
        groups: dict[bool | None, dict[str, Any]] = {None: {}, True: {}, False: {}}
        for name, value in fields.items():
            groups[per_rank.get(name)][name] = value
        for snapshot, group in zip(self.snapshots, groups.values(), strict=True):
            snapshot.take(FlatFields(group, fields) if group else _NO_FIELDS)

    def release(self) -> None:
        """Lets go of the script's objects, and keeps the memory for the next commit."""
        for snapshot in self.snapshots:
            snapshot.outlines, snapshot.source = {}, _NO_FIELDS
        release_unused()
