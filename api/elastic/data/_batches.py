"""What a sampler must know of loaders and their batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any


class _NotRowsError(Exception):
    pass


def check_loader(loader: Any, sampler: Any, usage: str) -> None:
    if getattr(loader, "sampler", None) is sampler and getattr(loader, "batch_size", None):
        raise ValueError(f"The Sampler makes whole batches, so it is no `sampler=`. {usage}")
    if not getattr(loader, "in_order", True):
        raise ValueError("A loader must keep the Sampler's order. Leave in_order=True.")


def emptied(batch: Any) -> Any:
    """A batch of one sample, without it. None if its parts are not rows of samples."""
    try:
        return map_parts(_emptied, batch, is_part=_is_one_value)
    except _NotRowsError:
        return None


def parts_of(tree: Any) -> Iterator[Any]:
    """All that nested containers hold."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif _is_record(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from parts_of(branch)
    else:
        yield tree


def map_parts(
    function: Callable[..., Any],
    tree: Any,
    *others: Any,
    is_part: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """A copy of nested containers, with `function` of each part and of those at its place."""

    def each(*branches: Any) -> Any:
        return map_parts(function, *branches, is_part=is_part)

    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key in tree:
            mapped[key] = each(*(x[key] for x in (tree, *others)))
        return mapped
    if _is_record(tree):
        mapped = copy.copy(tree)
        for name in (field.name for field in dataclasses.fields(tree)):
            object.__setattr__(mapped, name, each(*(getattr(x, name) for x in (tree, *others))))
        return mapped
    if isinstance(tree, list | tuple) and not is_part(tree):
        # Lists that differ in length have an entry for each row.
        is_alike = all(len(other) == len(tree) for other in others)
        branches = map(each, tree, *others) if is_alike else ()
        return getattr(tree, "_make", type(tree))(list(branches))
    return function(tree, *others)


def _is_record(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type)


def _is_one_value(part: Any) -> bool:
    return len(part) == 1 and isinstance(part[0], str | bytes | int | float)


def _emptied(part: Any) -> Any:
    if not isinstance(part, list | tuple) and tuple(getattr(part, "shape", ())[:1]) != (1,):
        raise _NotRowsError
    return part[:0]
