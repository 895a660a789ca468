"""Notices a script that goes on with an object of its State that loading had to replace."""

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from kungfu._frameworks._checksums import checksum
from kungfu.elastic.snapshots._arrays import Spec, spec_of
from kungfu.elastic.snapshots._memory import bytes_in, locate, owner_of
from kungfu.elastic.snapshots._outline import Outliner
from kungfu.elastic.snapshots._references import refer_to

# Gives a checksum of the contents, or None once they are gone.
_Reader = Callable[[], int | None]


class _Entry(NamedTuple):
    mistake: str
    readers: list[_Reader]
    checksums: list[int | None]
    successor: Callable[[], Any]


class Replaced:
    """Each is watched until the script lets go of it, or of what has taken its place."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, field: str, old: Any, new: Any) -> None:
        before, after, readers = spec_of(old), spec_of(new), [_reader(old)]
        what, fix = f"the {type(old).__name__}", f"Reach it only through state.{field}"
        if before and after and before.elements != after.elements:
            what += f" of {_describe(before)}, since the saved one is of {_describe(after)}"
            fix = f"Make it as it was saved, or reach it only through state.{field}"
        elif before and after:
            what += ", which is read-only or a part of a larger array"
            fix = "Give the State an array of its own, such as a copy(), or the whole array"
        # The script may read the old and write the new. No one array changes its shape, though.
        if before and after and before.shape == after.shape:
            readers.append(_reader(new))
        mistake = (
            f"The field {field!r} is out of step with the script. Loading could not write into "
            f"{what}, so the State has another, but the script still uses the old one. {fix}."
        )
        successor = (lambda: True) if new is None else refer_to(new)
        self._entries.append(_Entry(mistake, readers, [read() for read in readers], successor))

    def check(self) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            checksums = [read() for read in entry.readers]
            if checksums[0] is None:
                continue
            if any(x not in (None, y) for x, y in zip(checksums, entry.checksums, strict=True)):
                self._entries = entries
                raise ValueError(entry.mistake)
            if entry.successor() is not None:
                self._entries.append(entry)


def _describe(spec: Spec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _reader(value: Any) -> _Reader:
    if spec_of(value) is not None and (owner := owner_of(value)) is not None:
        memory, bounds = weakref.ref(owner), locate(value).bounds()
        return lambda: None if (own := memory()) is None else checksum(bytes_in(own, *bounds))
    reference = refer_to(value)
    return lambda: None if (own := reference()) is None else _checksum(own)


def _checksum(value: Any) -> int:
    if spec_of(value) is not None:
        return checksum(value)
    # Not of the arrays in it, which have homes of their own.
    return zlib.crc32(msgpack.packb(Outliner({"": value}).outlines, unicode_errors="surrogatepass"))
