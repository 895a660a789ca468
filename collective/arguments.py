"""Checks what users pass, on their own thread and before anything is sent."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from kungfu.native.formatting import brief
from kungfu.transport import join_address, split_address
from kungfu.transport.arguments import encode_name

__all__ = ["check_count", "check_name", "check_number", "check_rank", "check_ranks"]


# The router allows a little more, which a group's prefix takes.
LONGEST_NAME = 1000


def check_count(value: Any, what: str, least: int = 1) -> int:
    """An integer of at least `least`."""
    if (number := as_integer(value, what, "an integer")) < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def check_number(value: Any, what: str, least: float = 0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {brief(value)}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        span = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{what} must be finite and {span}, not {value}")
    return float(value)


def check_rank(rank: Any, size: int, what: str) -> int:
    number = as_integer(rank, what, "a rank, which is an integer")
    if not 0 <= number < size:
        raise ValueError(f"{what} is {number}, but the group's ranks run from 0 to {size - 1}")
    return number


def check_name(name: Any, what: str = "name") -> str:
    return encode_name(name, what, LONGEST_NAME).decode()


def check_ranks(ranks: Iterable[Any], size: int) -> list[int]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, str):
        raise TypeError(f"ranks must be a list of ranks, not {brief(ranks)}")
    members = [check_rank(rank, size, "an entry of ranks") for rank in islice(ranks, size + 1)]
    if not members or len(set(members)) < len(members):
        raise ValueError(f"ranks must list one or more ranks, each once, but is {brief(members)}")
    return members


def check_addresses(addresses: Sequence[str], own: str) -> list[str]:
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        raise TypeError(f"addresses must be a list of every rank's address, not {brief(addresses)}")
    listed = [join_address(*split_address(address)) for address in addresses]
    if len(set(listed)) < len(listed):
        raise ValueError(f"addresses must name each router once, but is {brief(listed)}")
    if own not in listed:
        raise ValueError(f"addresses must include this router's own, {own}, but is {brief(listed)}")
    return listed


def as_integer(value: Any, what: str, expected: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be {expected}, not {brief(value)}")
    return operator.index(value)
