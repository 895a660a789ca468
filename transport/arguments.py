"""Checks what callers pass, before anything is sent."""

import numbers
import re
from typing import Any

from kungfu.native import ffi, lib
from kungfu.native.formatting import brief
from kungfu.transport.kinds import Kind

__all__ = ["check_seconds", "check_timeout", "encode_name"]

_HOLDS_OBJECTS = "holds Python objects, which have no bytes to send. Serialise them."


def encode_name(name: Any, what: str = "name", longest: int = lib.KF_LONGEST_KEY) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    encoded = name.encode()
    if len(encoded) > longest:
        raise ValueError(
            f"{what} may take {longest} bytes of UTF-8, but {name[:32]!r}... takes {len(encoded)}"
        )
    return encoded


def check_kind(kind: Kind) -> Kind:
    if not isinstance(kind, Kind):
        raise TypeError(f"kind= is Kind.CONTROL, COLLECTIVE or PEER_TO_PEER, not {brief(kind)}")
    return kind


def check_seconds(seconds: Any, what: str) -> float:
    if not isinstance(seconds, (float, int, numbers.Real)):
        raise TypeError(f"{what} must be a number of seconds, not {brief(seconds)}")
    if not float(seconds) >= 0:
        raise ValueError(f"{what} must be 0 or more seconds, not {seconds}")
    return float(seconds)


def check_timeout(timeout: Any, default: float) -> float:
    return default if timeout is None else check_seconds(timeout, "timeout=")


def readable_bytes(payload: Any) -> memoryview:
    """The payload in C order. Only a strided one is copied."""
    view = _view(payload, "a payload")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def writable_bytes(into: Any) -> memoryview:
    view = _view(into, "into=")
    if view.readonly or not view.c_contiguous:
        raise ValueError("into= must be writable and C-contiguous, like a bytearray or a new array")
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _view(buffer: Any, what: str) -> memoryview:
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(
            f"{what} must be bytes, an array or another buffer, not {type(buffer).__name__}"
        ) from None
    except ValueError:
        return _view_without_format(buffer, what)
    # Field names stand between colons, and may contain an O of their own.
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError(f"{what} {_HOLDS_OBJECTS}")
    return view


def _view_without_format(array: Any, what: str) -> memoryview:
    """The bytes of an array whose dtype has no buffer format, such as bfloat16 or a datetime."""
    if not hasattr(array, "dtype"):
        raise ValueError(f"{what} is a buffer that has been released or closed")
    if array.dtype.hasobject:
        raise TypeError(f"{what} {_HOLDS_OBJECTS}")
    if not array.flags.c_contiguous:
        return memoryview(array.tobytes())
    view = memoryview(ffi.buffer(ffi.from_buffer(array)))
    return view if array.flags.writeable else view.toreadonly()
