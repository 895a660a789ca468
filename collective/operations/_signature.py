"""What ranks must agree on in a call, and how a disagreement is put into words."""

from hashlib import blake2b
from typing import NamedTuple

from kungfu.collective._errors import MismatchError
from kungfu.collective.strategies import Collective
from kungfu.transport.arrays import DataType

_SEPARATOR = "\x1f"
# Five of these fit in KF_DESCRIPTION_BYTES.
_FIELD_BYTES = 100


class Signature(NamedTuple):
    """The parts of a call that must be the same on every rank."""

    call: str  # as the user knows it
    collective: Collective | None = None  # None: no data moves
    dtype: DataType = DataType("", 1, None)
    shape: tuple[int, ...] = ()  # of the input, or of one row of it if `rows` is given
    op: str | None = None
    root: int | None = None
    rows: tuple[int, ...] | None = None  # in each block, where blocks may differ
    detail: str = ""  # stands for the array in errors
    compression: str | None = None

    def digest(self, strategy: str) -> int:
        # A subclass of str, such as an enum's member, has a repr of its own.
        return hash_text(repr((*self._replace(op="".join(self.op or "")), strategy)))

    def label(self) -> str:
        return f"{self.call} {self._array()}".rstrip()

    def _array(self) -> str:
        return self.detail or (self.dtype.describe(self.shape) if self.collective else "")

    def description(self, strategy: str) -> bytes:
        compression = f' and compression="{self.compression}"' if self.compression else ""
        fields = (
            self.call,
            self._array(),
            f'op="{self.op}"{compression}' if self.op else "",
            "" if self.root is None else f"root={self.root}",
            f"strategy {strategy}",
        )
        return _SEPARATOR.encode().join(map(_shorten, fields))


def hash_text(text: str) -> int:
    encoded = text.encode(errors="surrogatepass")
    return int.from_bytes(blake2b(encoded, digest_size=8).digest(), "little")


def _shorten(field: str) -> bytes:
    encoded = field.replace(_SEPARATOR, " ").encode(errors="backslashreplace")
    return encoded if len(encoded) <= _FIELD_BYTES else encoded[: _FIELD_BYTES - 3] + b"..."


def _fields(description: bytes) -> list[str]:
    """Splits a description into exactly five fields, even if a peer has garbled it."""
    return [*description.decode(errors="replace").split(_SEPARATOR), *[""] * 4][:5]


def mismatch_error(label: str, sides: dict[int, bytes]) -> MismatchError:
    """The error for two ranks that differ. `sides` maps each to its `Signature.description`."""
    fields = {rank: _fields(text) for rank, text in sides.items()}
    calls = {rank: call for rank, (call, *_) in fields.items()}
    (call, *first), (other_call, *second) = fields.values()
    if call != other_call:
        shown = [f"rank {rank} called {name}" for rank, name in calls.items()]
        advice = "Every rank must make its unnamed calls in the same order."
    else:
        # The array always helps to find the call. The rest is shown only where it differs.
        wanted = [index == 0 or first[index] != second[index] for index in range(len(first))]
        shown = [
            f"rank {rank} passed "
            + " with ".join(part for part, want in zip(rest, wanted, strict=True) if want and part)
            for rank, (_, *rest) in fields.items()
        ]
        last = "strategy" if wanted[3] else "root" if wanted[2] else "op"
        if ("compression" in first[1]) != ("compression" in second[1]):
            last = "compression"
        advice = f"Every rank must pass the same dtype, shape and {last}."
    message = f"{label} does not match across ranks: {', '.join(shown)}.\n{advice}"
    return MismatchError(message, calls)
