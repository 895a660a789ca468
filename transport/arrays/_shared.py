"""`kf.empty`: arrays that the other ranks of a host can read and write where they lie."""

import logging
import math
import operator
import sys
from itertools import islice
from typing import Any

import numpy as np

from kungfu.native import Arena
from kungfu.native.formatting import brief
from kungfu.transport.arrays._dtypes import is_torch_dtype, resolve_dtype, to_numpy

_warned = False


def new_arena() -> Arena | None:
    """Shared memory for `shared_array`, or None if the system gives none."""
    try:
        return Arena()
    except OSError:
        return None


def shared_array(arena: Arena | None, shape: Any, dtype: Any) -> Any:
    """An uninitialised NumPy array, or a CPU tensor if `dtype` is torch's.

    Without an arena, or room in it, the array is an ordinary one: as correct, only slower.
    """
    lengths = _lengths(shape)
    nbytes = math.prod(lengths) * resolve_dtype(dtype).itemsize
    memory, failure = None, "it could not be created"
    if nbytes and arena is not None:
        try:
            memory = arena.allocate(nbytes)
        except (MemoryError, OSError) as error:
            failure = str(error)

    if not is_torch_dtype(dtype):
        array = np.ndarray(lengths, to_numpy(dtype), memory)
    elif memory is None:
        array = sys.modules["torch"].empty(lengths, dtype=dtype, device="cpu")
    else:
        # Detached, so that autograd does not treat it as a view of another tensor.
        array = sys.modules["torch"].frombuffer(memory, dtype=dtype).view(lengths).detach()

    global _warned
    if nbytes and memory is None and not _warned:
        _warned = True
        logging.getLogger("kungfu").warning(
            "empty() is giving ordinary arrays, which reduce more slowly, "
            "for want of shared memory: %s",
            failure,
        )
    return array


def _lengths(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, islice(shape, 65) if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(
            f"shape must be an integer or a sequence of them, not {brief(shape)}"
        ) from None
    if len(lengths) > 64:
        raise ValueError("an array may have at most 64 axes")
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {brief(lengths)} has a negative length")
    return lengths
