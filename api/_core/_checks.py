"""Checks of what users pass to algorithms, monitors and policies."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Flat = NDArray[np.floating[Any]]

STATE_VERSION = 1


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


def check_flat(array: Any, what: str, *, writable: bool = True) -> Flat:
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float64):
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"{what} must be a NumPy array of float32 or float64, not {found}")
    if array.ndim != 1:
        raise ValueError(
            f"{what} must be flat, but has shape {array.shape}. Keep all layers in one array of "
            "one dimension, and use views of it."
        )
    if writable and not array.flags.writeable:
        raise ValueError(f"{what} is changed in place, but is read-only. Pass a copy.")
    return array


def stamp(owner: object, **fields: Any) -> dict[str, Any]:
    """A `state_dict`, which says what it is."""
    return {"version": STATE_VERSION, "kind": type(owner).__name__, **fields}


def check_stamp(owner: object, state: Any) -> None:
    kind = type(owner).__name__
    if not isinstance(state, Mapping) or "version" not in state or "kind" not in state:
        raise ValueError(f"{kind}.load_state_dict needs what its state_dict() returned")
    if state["version"] != STATE_VERSION:
        raise ValueError(
            f"this state has format version {state['version']!r}, but this KungFu reads version "
            f"{STATE_VERSION}. Upgrade KungFu."
        )
    if state["kind"] != kind:
        raise ValueError(f"this state was saved by {state['kind']}, so {kind} cannot load it")
