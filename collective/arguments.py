"""Checks of what users pass to a group, made on their own thread and before anything is sent."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from kungfu.transport import join_address, split_address

__all__ = [
    "check_count",
    "check_name",
    "check_number",
    "check_rank",
    "check_ranks",
    "check_timeout",
]


# The router allows a little more, which a group's prefix takes.
LONGEST_NAME = 1000


def check_count(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return int(value)


def check_number(value: Any, what: str, least: float = 0, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not (least <= float(value) <= most and math.isfinite(value)):
        span = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{what} must be finite and {span}, not {value}")
    return float(value)


def check_rank(rank: Any, size: int, what: str) -> int:
    if isinstance(rank, bool) or not hasattr(rank, "__index__"):
        raise TypeError(f"{what} must be a rank, which is an integer, not {rank!r}")
    number = operator.index(rank)
    if not 0 <= number < size:
        raise ValueError(f"{what} is {number}, but the group's ranks run from 0 to {size - 1}")
    return number


def check_name(name: Any, what: str = "name") -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    if (length := len(name.encode())) > LONGEST_NAME:
        raise ValueError(
            f"{what} may take {LONGEST_NAME} bytes of UTF-8, but {name[:32]!r}... takes {length}"
        )
    return str(name)


def check_timeout(timeout: Any, default: float) -> float:
    if timeout is None:
        return default
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
    return float(timeout)


def check_ranks(ranks: Iterable[Any], size: int) -> list[int]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, str):
        raise TypeError(f"ranks must be a list of ranks, not {ranks!r}")
    members = [check_rank(rank, size, "an entry of ranks") for rank in ranks]
    if not members or len(set(members)) < len(members):
        raise ValueError(f"ranks must list one or more ranks, each once, but is {members}")
    return members


def check_addresses(addresses: Sequence[str], own: str) -> list[str]:
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        raise TypeError(f"addresses must be a list of every rank's address, not {addresses!r}")
    listed = [join_address(*split_address(address)) for address in addresses]
    if len(set(listed)) < len(listed):
        raise ValueError(f"addresses must name each router once, but is {listed}")
    if own not in listed:
        raise ValueError(f"addresses must include this router's own, {own}, but is {listed}")
    return listed
