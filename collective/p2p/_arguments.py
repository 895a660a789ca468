"""Checks of the arguments that only peer-to-peer calls have."""

import operator
from typing import Any

from kungfu.collective.arguments import check_name

_LARGEST_CONTROL_MESSAGE = 1_000_000


def check_label(label: Any, what: str) -> int | str:
    """Checks the label of a version or a queue."""
    if isinstance(label, str):
        return check_name(label, what)
    if isinstance(label, bool) or not hasattr(label, "__index__"):
        raise TypeError(f"{what} must be an integer or a string, not {label!r}")
    number = operator.index(label)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} must fit in 64 bits")
    return number


def check_version(version: Any) -> int | str | None:
    return None if version is None else check_label(version, "version")


def check_control_data(data: Any) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a control message must be bytes, not {type(data).__name__}")
    if (length := memoryview(data).nbytes) > _LARGEST_CONTROL_MESSAGE:
        raise ValueError(
            f"a control message may take {_LARGEST_CONTROL_MESSAGE} bytes, but this one takes "
            f"{length}. Use send or put for bulk data."
        )
    return bytes(data)
