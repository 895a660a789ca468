"""A copy of some fields, which can be restored, sent to other ranks, or written to a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from kungfu import Group
from kungfu.elastic.snapshots._arrays import Block, read_specs, spec_of
from kungfu.elastic.snapshots._memory import locate
from kungfu.elastic.snapshots._objects._adapters import Kind
from kungfu.elastic.snapshots._objects._settings import Parameters
from kungfu.elastic.snapshots._originals import Changes, Originals
from kungfu.elastic.snapshots._outline import Outliner, places
from kungfu.elastic.snapshots._rebuilding import Loading, Rebuilder
from kungfu.elastic.snapshots._stale import Replaced
from kungfu.elastic.snapshots._targets import HomeFinder, Homes, homes_in_rollback


class Snapshot:
    def __init__(self) -> None:
        self.block = Block()
        self.outlines: dict[str, Any] = {}
        self.pickled: dict[str, str] = {}
        self._changes: Changes | None = None
        self._source: tuple[Outliner, Originals] | None = None  # if it was taken in this process

    def take(self, source: Outliner, originals: Originals) -> None:
        self.block.lay_out(source.specs)
        self.block.fill(source.arrays)
        self.outlines, self.pickled = source.outlines, source.pickled
        self._source = source, originals

    def release(self) -> None:
        """Lets go of the script's objects, and keeps the memory."""
        self.outlines, self._source = {}, None

    def objects(self) -> list[tuple[Kind, Any]]:
        found = () if self._source is None else self._source[0].objects.values()
        return [(kind, setup.thing) for kind, setup in found]

    def roll_back(self, replaced: Replaced) -> dict[str, Any]:
        assert self._source is not None
        for _, setup in self._source[0].objects.values():
            setup.restore()
        return self._rebuild(homes_in_rollback(self._source[0]), {}, replaced, True, True)

    def load(
        self,
        present: dict[str, Any],
        originals: Originals,
        replaced: Replaced,
        *,
        allow_pickle: bool = True,
        is_training: bool = True,
        is_lagging: bool = False,
    ) -> dict[str, Any]:
        """The fields of another process, in this one's `present` objects where that is right."""
        own = Outliner(present)
        finder = HomeFinder(self.block, self._changes, originals, is_lagging=is_lagging)
        with _loading("its fields"):
            homes = finder.find(self.outlines, own)
        return self._rebuild(homes, present, replaced, allow_pickle, is_training)

    def header(self) -> bytes:
        """All but the arrays' elements, which are in `block.data`."""
        contents = {"fields": self.outlines, "arrays": self.block.specs, "pickled": self.pickled}
        if self._source is not None:
            contents["changes"] = self._source[1].changes(self._source[0])
        packed: bytes = msgpack.packb(contents, unicode_errors="surrogatepass")
        return packed

    def expect(self, header: bytes, most_bytes: int | None = None) -> None:
        """The caller then fills `block.data`."""
        contents = msgpack.unpackb(header, unicode_errors="surrogatepass")
        self.outlines, self.pickled = dict(contents["fields"]), dict(contents["pickled"])
        if not all(type(name) is str and name[:1] != "_" for name in self.outlines):
            raise ValueError("one of its fields has a name that no field can have")
        self._changes, self._source = contents.get("changes"), None
        specs = read_specs(contents["arrays"])
        if most_bytes is not None and sum(spec.room for spec in specs) > most_bytes:
            raise ValueError("its arrays are larger than the file")
        self.block.lay_out(specs)

    def broadcast(self, group: Group, root: int) -> None:
        is_root = group.rank() == root
        header = group.broadcast_object(self.header() if is_root else None, root=root)
        if not is_root:
            self.expect(header)
        if self.block.data.size:
            group.broadcast(self.block.data, root=root, out=self.block.data)

    def _rebuild(
        self,
        homes: Homes,
        present: dict[str, Any],
        replaced: Replaced,
        allow_pickle: bool,
        is_training: bool,
    ) -> dict[str, Any]:
        with _loading("its arrays"):
            rebuilder = Rebuilder(self.block, homes, allow_pickle)
        values: dict[str, Any] = {}
        loadings: list[tuple[str, Loading]] = []
        for name, outline in self.outlines.items():
            with _loading(f"the field {name!r}"):
                values[name] = rebuilder.build(outline)
            loadings += [(name, loading) for loading in rebuilder.loadings[len(loadings) :]]
        # Only now, since an optimizer needs the parameters of any field.
        parameters = Parameters(present | values)
        for name, (kind, thing, state, settings, tensors) in loadings:
            with _loading(f"the field {name!r}"):
                setup = kind.setup(thing, parameters)
                if settings is not None:
                    setup.apply(settings, is_training=is_training)
                setup.load(tensors)
                kind.load(thing, state)
        self._watch_replaced(homes, rebuilder, replaced)
        return values

    def _watch_replaced(self, homes: Homes, rebuilder: Rebuilder, replaced: Replaced) -> None:
        built = {place.path: rebuilder.built(place.outline) for place in places(self.outlines)}
        kept = {_identity(value) for value in built.values()}
        for place, old in homes.expected:
            is_loaded = place.is_in_object or place.outline[0] == "object"
            if not is_loaded and _identity(old) not in kept:
                replaced.add(place.field, old, built.get(place.path))


def _identity(value: Any) -> object:
    return id(value) if spec_of(value) is None else locate(value)


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"State cannot load {what}: {error}\nEvery rank, and a job that resumes from a "
            "checkpoint, must make its State from the same kinds of object."
        ) from error
