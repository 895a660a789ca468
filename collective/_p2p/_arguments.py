"""Checks what users pass, on their own thread and before anything is sent."""

import numbers
import operator
from typing import Any

# The router allows a little more, which our prefix takes.
LONGEST_NAME = 1000
LARGEST_CONTROL_MESSAGE = 1_000_000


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


def check_label(label: Any, what: str) -> int | str:
    """A version or a queue."""
    if isinstance(label, str):
        return check_name(label, what)
    if isinstance(label, bool) or not hasattr(label, "__index__"):
        raise TypeError(f"{what} must be an integer or a string, not {label!r}")
    number = operator.index(label)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} must fit in 64 bits")
    return number


def check_timeout(timeout: Any, default: float) -> float:
    if timeout is None:
        return default
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout}")
    return float(timeout)


def check_control_data(data: Any) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a control message must be bytes, not {type(data).__name__}")
    if (length := memoryview(data).nbytes) > LARGEST_CONTROL_MESSAGE:
        raise ValueError(
            f"a control message may take {LARGEST_CONTROL_MESSAGE} bytes, but this one takes "
            f"{length}. Use send or put for bulk data."
        )
    return bytes(data)
