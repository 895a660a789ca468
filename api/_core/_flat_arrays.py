"""The flat arrays of weights and gradients that algorithms and monitors take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Flat = NDArray[np.floating[Any]]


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
