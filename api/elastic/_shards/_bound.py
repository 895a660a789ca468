"""The fields of a State that `bind` sets, from one membership to the next."""

import gc
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kungfu import Group
from kungfu._core import join_world
from kungfu._core.membership import current_worker
from kungfu._frameworks._torch_tensors import is_module
from kungfu.elastic._shards._binding import is_sharded, prepare_load, split
from kungfu.elastic._shards._resharding import fill_parts
from kungfu.elastic._shards._store import ShardStore, make_label
from kungfu.elastic._snapshots._adapters import ObjectAdapter
from kungfu.elastic._snapshots._snapshot import SnapshotSet

# Two fields that no script can name: the trees by field, and the label of the commit's shards.
# Part of the checkpoint format.
TREES, LABEL = "bound objects", "bound shards"


def label_of(commit: SnapshotSet) -> str | None:
    """The label of the commit's shards, or None if it has none."""
    label: str | None = commit.shared.outlines.get(LABEL)
    return label


class BoundFields:
    """Binds and commits them. `attributes` are the State's."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # those that this membership has bound
        self.store = ShardStore()
        self._token, self._commits = "", 0

    def bind(self, attributes: dict[str, Any], objects: dict[str, Any], is_in_job: bool) -> None:
        for name, x in objects.items():
            if not ObjectAdapter.handles(x):
                raise TypeError(
                    f"bind() takes objects with state_dict() and load_state_dict(), but {name} is "
                    f"a {type(x).__name__}. Make that an ordinary field."
                )
            if attributes.get(name) is not None and name not in self.names:
                raise ValueError(
                    f"{name!r} is an ordinary field of this State. Pass an object to State() if it "
                    "is made once, or to bind() if the training function makes it, but not to both."
                )
        group = join_world() if is_in_job else None
        saved = attributes.get(TREES, {})
        for name in [x for x in objects if x in saved and x not in self.names]:
            with _naming_in_errors(name):
                parts, load = prepare_load(name, objects[name], saved[name])
            if is_sharded(saved[name]):
                fill_parts(group, self.store, attributes[LABEL], parts)
            with _naming_in_errors(name):
                load()
        if group is not None and not self._token:
            self._token = group.broadcast_object(secrets.token_hex(6))
        self.names.update(objects)
        _watch_gradients(objects)

    def unbind(self, attributes: dict[str, Any]) -> None:
        """Lets go of the objects, so that the next ones have their memory."""
        for name in self.names & attributes.keys():
            attributes[name] = None
        if self.names:
            self.names, self._token, self._commits = set(), "", 0
            gc.collect()  # FSDP's and DDP's objects refer to each other.

    def missing(self, attributes: dict[str, Any]) -> list[str]:
        """The saved fields that have not been bound again."""
        return [x for x in attributes.get(TREES, ()) if x in attributes and x not in self.names]

    @contextmanager
    def committing(self, attributes: dict[str, Any]) -> Iterator[None]:
        """Saves the objects around a block that copies the fields. Every rank calls it."""
        if missing := self.missing(attributes):
            raise ValueError(
                f"The State has saved {missing[0]!r}, but this call of the training function has "
                f"not bound it. Call state.bind({missing[0]}=...) before commit(), or drop it with "
                f"`del state.{missing[0]}`."
            )
        objects = {x: attributes[x] for x in sorted(self.names) if attributes.get(x) is not None}
        _watch_gradients(objects)
        trees, parts = split(objects)
        world, worker = join_world(), current_worker()
        self._commits += 1
        label = make_label(f"{self._token}{self._commits}", world.size())
        attributes.update({TREES: trees, LABEL: None if parts is None else label})
        if parts is None:
            yield
            self.store.held.clear()
            return
        if worker is not None and world.rank() == 0:
            worker.note_sharded()
        with self.store.committing(world, label, parts, backs_up=worker is not None):
            yield

    def protect(self, group: Group, label: str | None, stayers: list[int] | None = None) -> bool:
        """Gives the ranks, or those that stay, two copies of each shard. False if one is lost."""
        if label is None:
            return True
        if all(holders := self.store.holders(group, label)) and current_worker() is not None:
            self.store.spread(group, label, holders, stayers or range(group.size()))
        return all(holders)


def _watch_gradients(objects: dict[str, Any]) -> None:
    if parameters := [p for x in objects.values() if is_module(x) for p in x.parameters()]:
        from kungfu.elastic._snapshots._adapters._gradients import mark_unused_gradients

        mark_unused_gradients(parameters)


@contextmanager
def _naming_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, LookupError) as error:
        raise ValueError(
            f"bind() cannot fill {name}: {error}\nBuild it as it was when the State was saved. "
            "Only its sharding may differ."
        ) from error
