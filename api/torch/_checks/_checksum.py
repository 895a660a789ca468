"""Checksums with which ranks find out whether they hold the same values."""

import io
import pickle
from contextlib import suppress
from typing import Any
from zlib import crc32

import torch

from kungfu._frameworks._checksums import quick_checksum
from kungfu._frameworks._torch_tensors import is_dense, take_apart


def fingerprint(facts: object) -> tuple[int, int]:
    """A hash of `facts` and its square, both small enough to be summed exactly."""
    number = crc32(repr(facts).encode()) >> 12
    return number, number * number


def all_equal(count: float, total: float, total_of_squares: float) -> bool:
    """Whether the fingerprints that have these sums are all the same."""
    return int(count) * int(total_of_squares) == int(total) ** 2


def deep_checksum(value: Any) -> int:
    """The checksum of a tensor, or of anything that holds tensors, as far as pickle gets in it."""
    if isinstance(value, torch.Tensor) and is_dense(value):
        return crc32(f"{value.dtype}{value.shape}".encode(), quick_checksum(value))
    pickler = _ChecksumPickler(summary := io.BytesIO())
    pickler.fast = True  # Otherwise the bytes depend on which equal objects are the same object.
    with suppress(Exception):
        pickler.dump(take_apart(value) if isinstance(value, torch.Tensor) else value)
    return crc32(summary.getvalue())


class _ChecksumPickler(pickle.Pickler):
    def persistent_id(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return deep_checksum(x)
        if isinstance(x, dict | set | frozenset):
            return str(sorted(map(deep_checksum, x.items() if isinstance(x, dict) else x)))
        return None
