"""A copy of some fields, which can be restored, sent to other ranks, or written to a file."""

from typing import Any

import msgpack

from kungfu import Group
from kungfu.elastic._arrays import Block, Spec
from kungfu.elastic._kinds import Kind
from kungfu.elastic._outline import Outliner
from kungfu.elastic._rebuilding import Rebuilder


class Snapshot:
    def __init__(self) -> None:
        self.block = Block()
        self.outlines: dict[str, Any] = {}
        self.pickled: dict[str, str] = {}
        self._source: Outliner | None = None  # if it was taken in this process

    def take(self, fields: dict[str, Any]) -> None:
        source = Outliner()
        self.outlines = {name: source.field(name, value) for name, value in fields.items()}
        self.block.lay_out(source.specs)
        self.block.fill(source.arrays)
        self._source, self.pickled = source, source.pickled

    def release(self) -> None:
        """Lets go of the script's objects, and keeps the memory."""
        self.outlines, self._source = {}, None

    def objects(self) -> list[tuple[Kind, Any]]:
        return [] if self._source is None else list(self._source.objects.values())

    def restore(self, present: dict[str, Any], *, allow_pickle: bool = True) -> dict[str, Any]:
        source, values = self._source, {}
        origins, arrays = ({}, None) if source is None else (source.origins, source.arrays)
        rebuilder = Rebuilder(self.block, origins, arrays, allow_pickle)
        for name, outline in self.outlines.items():
            try:
                values[name] = rebuilder.build(outline, present.get(name))
            except Exception as error:
                raise ValueError(
                    f"State cannot load the field {name!r}: {error}\nEvery rank, and a job that "
                    "resumes from a checkpoint, must make its State from the same kinds of object."
                ) from error
        return values

    def header(self) -> bytes:
        """All but the arrays' elements, which are in `block.data`."""
        contents = {"fields": self.outlines, "arrays": self.block.specs, "pickled": self.pickled}
        packed: bytes = msgpack.packb(contents, unicode_errors="surrogatepass")
        return packed

    def expect(self, header: bytes) -> None:
        """The caller then fills `block.data`."""
        contents = msgpack.unpackb(header, unicode_errors="surrogatepass")
        self.outlines, self.pickled, self._source = contents["fields"], contents["pickled"], None
        specs = [
            Spec._make(tuple(part) if type(part) is list else part for part in spec)
            for spec in contents["arrays"]
        ]
        self.block.lay_out(specs)

    def broadcast(self, group: Group, root: int) -> None:
        is_root = group.rank() == root
        header = group.broadcast_object(self.header() if is_root else None, root=root)
        if not is_root:
            self.expect(header)
        if self.block.data.size:
            group.broadcast(self.block.data, root=root, out=self.block.data)
