"""Notices a script that goes on with an object of its State that loading had to replace."""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import msgpack

from kungfu._frameworks._checksums import checksum
from kungfu.elastic._snapshots._arrays import ArraySpec, spec_of
from kungfu.elastic._snapshots._memory import bytes_between, locate, memory_owner
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._references import weak_reference


class StaleObject:
    """Watches `old`, in whose place a field now has `new`."""

    def __init__(self, field: str, old: Any, new: Any) -> None:
        before, after, checksummers = spec_of(old), spec_of(new), [_checksummer(old)]
        what, fix = f"the {type(old).__name__}", f"Reach it only through state.{field}"
        if before and after and not before.matches(after):
            what += f" of {_describe(before)}, since the saved one is of {_describe(after)}"
            fix = f"Make it as it was saved, or reach it only through state.{field}"
        elif before and after:
            what += ", which is read-only or a part of a larger array"
            fix = "Give the State an array of its own, such as a copy(), or the whole array"
        # The script may read the old and write the new. No one array changes its shape, though.
        if before and after and before.shape == after.shape:
            checksummers.append(_checksummer(new))
        self._mistake = (
            f"The field {field!r} is out of step with the script. Loading could not write into "
            f"{what}, so the State has another, but the script still uses the old one. {fix}."
        )
        self._replacement = (lambda: True) if new is None else weak_reference(new)
        self._checksummers, self._checksums = checksummers, [each() for each in checksummers]

    def check(self) -> bool:
        """Raises if the script has written to it. False once it, or its replacement, is gone."""
        checksums = [each() for each in self._checksummers]
        if checksums[0] is None:
            return False
        if any(x not in (None, y) for x, y in zip(checksums, self._checksums, strict=True)):
            raise ValueError(self._mistake)
        return self._replacement() is not None


def _describe(spec: ArraySpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _checksummer(value: Any) -> Callable[[], int | None]:
    """A function that gives a checksum of the contents, or None once they are gone."""
    if spec_of(value) is not None and (owner := memory_owner(value)) is not None:
        memory, bounds = weakref.ref(owner), locate(value).bounds()
        return lambda: None if (own := memory()) is None else checksum(bytes_between(own, *bounds))
    reference = weak_reference(value)
    return lambda: None if (own := reference()) is None else _checksum(own)


def _checksum(value: Any) -> int:
    if spec_of(value) is not None:
        return checksum(value)
    # Not of the arrays in it, which have targets of their own.
    outlines = FlatFields({"": value}).outlines
    return zlib.crc32(msgpack.packb(outlines, unicode_errors="surrogatepass"))
