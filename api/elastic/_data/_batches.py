"""Walks the nested containers of which batches and tasks are made."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any


class _NotRowsError(Exception):
    """A leaf of a batch does not have one row for each sample."""


def without_sample(batch: Any) -> Any:
    """Takes the sample out of a batch of one. None if its leaves are not rows of samples."""
    try:
        return map_leaves(_without_row, batch, is_leaf=_is_one_value)
    except _NotRowsError:
        return None


def leaves_of(tree: Any) -> Iterator[Any]:
    """Yields all that nested containers and dataclasses hold."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif _is_dataclass_instance(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from leaves_of(branch)
    else:
        yield tree


def map_leaves(
    function: Callable[..., Any],
    tree: Any,
    *others: Any,
    is_leaf: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """Copies nested containers, with `function` of each leaf and its counterparts in `others`."""

    def each(*branches: Any) -> Any:
        return map_leaves(function, *branches, is_leaf=is_leaf)

    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key in tree:
            mapped[key] = each(*(x[key] for x in (tree, *others)))
        return mapped
    if _is_dataclass_instance(tree):
        mapped = copy.copy(tree)
        for name in (field.name for field in dataclasses.fields(tree)):
            object.__setattr__(mapped, name, each(*(getattr(x, name) for x in (tree, *others))))
        return mapped
    if isinstance(tree, list | tuple) and not is_leaf(tree):
        # Lists that differ in length have an entry for each row.
        is_alike = all(len(other) == len(tree) for other in others)
        branches = map(each, tree, *others) if is_alike else ()
        return getattr(tree, "_make", type(tree))(list(branches))
    return function(tree, *others)


def _is_dataclass_instance(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type)


def _is_one_value(leaf: Any) -> bool:
    return len(leaf) == 1 and isinstance(leaf[0], str | bytes | int | float)


def _without_row(leaf: Any) -> Any:
    if not isinstance(leaf, list | tuple) and tuple(getattr(leaf, "shape", ())[:1]) != (1,):
        raise _NotRowsError
    return leaf[:0]
