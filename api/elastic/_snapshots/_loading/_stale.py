"""Notices a script that goes on with an object of its State that loading had to replace."""

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from kungfu._frameworks._checksums import checksum
from kungfu.elastic._snapshots._arrays import ArraySpec, spec_of
from kungfu.elastic._snapshots._memory import bytes_between, locate, memory_owner
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._references import weak_reference

# Gives a checksum of the contents, or None once they are gone.
_Checksummer = Callable[[], int | None]


class _StaleObject(NamedTuple):
    mistake: str
    checksummers: list[_Checksummer]
    checksums: list[int | None]
    replacement: Callable[[], Any]


class StaleObjects:
    """Watches each replaced object until the script lets go of it, or of its replacement."""

    def __init__(self) -> None:
        self._entries: list[_StaleObject] = []

    def add(self, field: str, old: Any, new: Any) -> None:
        """Starts to watch `old`, in whose place the field now has `new`."""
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
        mistake = (
            f"The field {field!r} is out of step with the script. Loading could not write into "
            f"{what}, so the State has another, but the script still uses the old one. {fix}."
        )
        replacement = (lambda: True) if new is None else weak_reference(new)
        checksums = [each() for each in checksummers]
        self._entries.append(_StaleObject(mistake, checksummers, checksums, replacement))

    def check(self) -> None:
        """Raises if the script has written to a replaced object."""
        entries, self._entries = self._entries, []
        for entry in entries:
            checksums = [each() for each in entry.checksummers]
            if checksums[0] is None:
                continue
            if any(x not in (None, y) for x, y in zip(checksums, entry.checksums, strict=True)):
                self._entries = entries
                raise ValueError(entry.mistake)
            if entry.replacement() is not None:
                self._entries.append(entry)


def _describe(spec: ArraySpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _checksummer(value: Any) -> _Checksummer:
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
