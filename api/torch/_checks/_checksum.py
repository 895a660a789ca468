"""Checksums with which ranks find out whether they hold the same values."""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from zlib import crc32

import torch

from kungfu._frameworks._torch_tensors import is_dense, take_apart


def fingerprint(facts: object) -> tuple[int, int]:
    """A number and its square, both small enough to be summed exactly."""
    number = crc32(repr(facts).encode()) >> 12
    return number, number * number


def all_equal(count: float, total: float, total_of_squares: float) -> bool:
    return int(count) * int(total_of_squares) == int(total) ** 2


def checksum(value: Any) -> int:
    """Of a tensor, or of anything that holds tensors. It ends where pickle would fail."""
    if isinstance(value, torch.Tensor) and is_dense(value):
        return crc32(f"{value.dtype}{value.shape}".encode(), checksum_of_elements([value]))
    pickler = _Summarizer(summary := io.BytesIO())
    pickler.fast = True  # Otherwise the bytes depend on which equal objects are the same object.
    with suppress(Exception):
        pickler.dump(take_apart(value) if isinstance(value, torch.Tensor) else value)
    return crc32(summary.getvalue())


def checksum_of_elements(tensors: Iterable[Any], result: int = 0) -> int:
    """Of dense tensors, with one transfer from each device. It continues from `result`."""
    by_device = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
            by_device[tensor.device].append(flat.as_strided([flat.numel()], [1]).view(torch.uint8))
    for parts in by_device.values():
        result = crc32(torch.cat(parts).cpu().numpy(), result)
    return result


class _Summarizer(pickle.Pickler):
    def persistent_id(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return checksum(x)
        if isinstance(x, dict | set | frozenset):
            return str(sorted(map(checksum, x.items() if isinstance(x, dict) else x)))
        return None
