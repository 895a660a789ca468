"""What a sampler must know of loaders and their batches."""

from collections.abc import Mapping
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
        return _emptied(batch)
    except _NotRowsError:
        return None


def _emptied(part: Any) -> Any:
    if hasattr(part, "shape"):
        if tuple(part.shape[:1]) != (1,):
            raise _NotRowsError
        return part[:0]
    if isinstance(part, Mapping):
        return {key: _emptied(value) for key, value in part.items()}
    if not isinstance(part, list | tuple):
        raise _NotRowsError
    if len(part) == 1 and isinstance(part[0], str | bytes | int | float):
        return part[:0]
    return getattr(part, "_make", type(part))(map(_emptied, part))
