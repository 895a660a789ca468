"""The fields of a State that `bind` sets, from one membership to the next."""

import gc
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kungfu import Group
from kungfu._core import join_world
from kungfu._core.membership import current_worker
from kungfu._frameworks._checksums import quick_checksum
from kungfu.elastic._shards._binding import is_sharded, prepare_load, split
from kungfu.elastic._shards._objects import (
    check_ranks_agree,
    identity_of,
    watch_gradients,
)
from kungfu.elastic._shards._resharding import fill_parts
from kungfu.elastic._shards._store import Parts, ShardStore, make_label
from kungfu.elastic._snapshots._adapters import ObjectAdapter
from kungfu.elastic._snapshots._references import weak_reference
from kungfu.elastic._snapshots._snapshot import SnapshotSet

# Two fields that no script can name: the trees by field, and the label of the commit's shards.
# The label is None if nothing is sharded, and a snapshot has None in the objects' own fields.
# Part of the checkpoint format.
TREES, LABEL = "bound objects", "bound shards"


def label_of(commit: SnapshotSet) -> str | None:
    """The label of the commit's shards, or None if it has none."""
    label: str | None = commit.shared.outlines.get(LABEL)
    return label


def refuse_ordinary_fields(fields: dict[str, Any], commit: SnapshotSet, path: Path) -> None:
    """Raises if a checkpoint has a bound object where the State has an ordinary one."""
    _, names, *_ = commit.shared.outlines.get(TREES) or (None, ())
    for name in names:
        if fields.get(name) is not None:
            raise ValueError(
                f"The checkpoint {path} has {name!r} as bind() saved it. Leave it out of State(), "
                f"and call state.bind({name}=...) after loading."
            )


class BoundFields:
    """Binds and saves them. `attributes` are the State's."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # those that this membership has bound
        self.store = ShardStore()
        self._token, self._saves, self._rank = "", 0, -1
        self._checksum: int | None = None  # of the parts as they were filled, until they are saved
        # Weak references to what this membership, and the one before, have bound.
        self._present: list[Callable[[], Any]] = []
        self._earlier: list[Callable[[], Any]] = []

    def bind(self, attributes: dict[str, Any], objects: dict[str, Any], is_in_job: bool) -> None:
        saved = attributes.get(TREES, {})
        for name, x in objects.items():
            self._check(name, x, attributes.get(name), name in saved)
        group = join_world() if is_in_job else None
        for name in (filled := [x for x in objects if x in saved and x not in self.names]):
            with _naming_in_errors(name):
                parts, load = prepare_load(name, objects[name], saved[name])
            if is_sharded(saved[name]):
                fill_parts(group, self.store, attributes[LABEL], parts)
            with _naming_in_errors(name):
                load()
        if group is not None and not self._token:
            self._token = group.broadcast_object(secrets.token_hex(6))
        self.names.update(objects)
        attributes.update(objects)
        if filled:
            self._checksum = _checksum_of(split(self._objects(attributes))[1])
        self._present += [weak_reference(identity_of(x)) for x in objects.values()]
        watch_gradients(objects)

    def _check(self, name: str, x: Any, present: Any, is_saved: bool) -> None:
        if not ObjectAdapter.handles(x):
            raise TypeError(
                f"bind() takes objects with state_dict() and load_state_dict(), but {name} is a "
                f"{type(x).__name__}. Make that an ordinary field."
            )
        is_old = any(reference() is identity_of(x) for reference in self._earlier)
        # An old one may have been trained since, and no commit could take that back.
        if name not in self.names and (present is not None or (is_old and not is_saved)):
            raise ValueError(
                f"{name!r} is an ordinary field, or was made for an earlier membership. Pass an "
                "object to State() if it is made once, and to bind() if the training function "
                "makes it."
            )

    def unbind(self, attributes: dict[str, Any]) -> None:
        """Lets go of the objects, so that the next ones have their memory."""
        if self.names:
            self._earlier, self._present = self._present, []
            attributes.update(dict.fromkeys(self.names & attributes.keys()))
            self.names, self._token, self._saves, self._checksum = set(), "", 0, None
            gc.collect()  # FSDP's and DDP's objects refer to each other.

    @contextmanager
    def committing(self, attributes: dict[str, Any]) -> Iterator[None]:
        """Saves the objects around a block that copies the fields. Every rank calls it."""
        if missing := self._missing(attributes):
            raise ValueError(
                f"The State has saved {missing[0]!r}, but this call of the training function has "
                f"not bound it. Call state.bind({missing[0]}=...) before commit(), or drop it with "
                f"`del state.{missing[0]}`."
            )
        watch_gradients(self._objects(attributes))
        if (shards := self._split(attributes)) is None:
            yield
            self.store.held.clear()
        else:
            with self.store.committing(*shards):
                yield

    def save_for_next_function(self, attributes: dict[str, Any], last: SnapshotSet) -> None:
        """Keeps the objects as the function leaves them. A rollback still finds its commit."""
        if self.names and not self._missing(attributes):
            if (shards := self._split(attributes)) is not None:
                self.store.add(*shards, label_of(last))

    def check_before_function(self, attributes: dict[str, Any]) -> None:
        """Raises if the objects that an earlier function has bound are not as it saved them."""
        trees, parts = split(self._objects(attributes))
        if parts is not None:
            saved = self._checksum
            own = self.store.held.get((attributes.get(LABEL, ""), self._rank))
            if saved is None and own is not None:
                saved = quick_checksum(*own.tensors())
            if saved != _checksum_of(parts):
                raise ValueError(
                    "The bound objects' shards have changed since they were saved, so they no "
                    "longer fit the other fields. Change them only before a commit, or in a "
                    "training function that binds every saved field and returns."
                )
        if trees:
            attributes[TREES] = attributes.get(TREES, {}) | trees

    def _objects(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {x: attributes[x] for x in sorted(self.names) if attributes.get(x) is not None}

    def _missing(self, attributes: dict[str, Any]) -> list[str]:
        """The saved fields that have not been bound again."""
        return [x for x in attributes.get(TREES, ()) if x in attributes and x not in self.names]

    def _split(self, attributes: dict[str, Any]) -> tuple[Group, str, Parts, bool] | None:
        """Sets the two fields, and returns what the store needs if anything is sharded."""
        objects, world, worker = self._objects(attributes), join_world(), current_worker()
        trees, parts = split(objects)
        self._rank = world.rank()
        if not self._saves:
            check_ranks_agree(world, objects)
        self._saves, self._checksum = self._saves + 1, None
        label = make_label(f"{self._token}{self._saves}", world.size())
        attributes.update({TREES: trees, LABEL: None if parts is None else label})
        if parts is not None and worker is not None and world.rank() == 0:
            worker.note_sharded()
        return None if parts is None else (world, label, parts, worker is not None)

    def protect(self, group: Group, label: str | None, stayers: list[int] | None = None) -> bool:
        """Gives the ranks, or those that stay, two copies of each shard. False if one is lost."""
        if label is None:
            return True
        if all(holders := self.store.holders(group, label)) and current_worker() is not None:
            self.store.spread(group, label, holders, stayers or range(group.size()))
        return all(holders)


def _checksum_of(parts: Parts | None) -> int:
    return quick_checksum(*(part for _, part in (parts or {}).values()))


@contextmanager
def _naming_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError) as error:
        raise ValueError(
            f"bind() cannot fill {name}: {error}\nBuild it as it was when the State was saved. "
            "Only its sharding may differ."
        ) from error
