"""The `compression=` of an all-reduce, and the error feedback that optimizers pass for it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kungfu.collective.layout import RankLayout
from kungfu.native import lib
from kungfu.native.formatting import brief
from kungfu.transport.arrays import DataType

_FLOATS = (lib.KF_FLOAT16, lib.KF_BFLOAT16, lib.KF_FLOAT32, lib.KF_FLOAT64)


class ErrorFeedback:
    """As `compression=`, it means "int8", and adds what each call rounds away to the next call.

    Each array that is reduced again and again needs its own. It starts from zero in a new group, at
    a new size and in a copy, since which rank holds which error depends on all of those.
    """

    def __init__(self) -> None:
        self._layout: RankLayout | None = None
        self._residuals: dict[DataType, NDArray[Any]] = {}
        # As they were before the last call. Kept only once `undo` has been needed.
        self._earlier: dict[DataType, NDArray[Any]] | None = None

    def __reduce__(self) -> Any:
        return ErrorFeedback, ()

    def clear(self) -> None:
        """Forgets the error, because the last result was not used. A call may be under way."""
        self._residuals, self._earlier = {}, self._earlier and {}

    def clear_unless_finite(self, results: Iterable[Any]) -> None:
        """A step that overflows is skipped, and its error may be as large as a later gradient."""
        with np.errstate(invalid="ignore"):
            ends = [end for x in results if 0 not in x.shape for end in (x.min(), x.max())]
        if not all(map(math.isfinite, ends)):
            self.clear()

    def undo(self) -> None:
        """Takes back the last call, which has ended. The first time, that is only a `clear`."""
        self._residuals, self._earlier = self._earlier or {}, {}

    def residual(self, layout: RankLayout, dtype: DataType, count: int) -> NDArray[Any]:
        """The array that the engine adds to a call's input, and fills with the new error."""
        if layout is not self._layout:
            self._layout = layout
            self.clear()
        residual = self._residuals.get(dtype)
        if residual is None or residual.size != count:
            wide = np.float64 if dtype.code == lib.KF_FLOAT64 else np.float32
            residual = self._residuals[dtype] = np.zeros(count, wide)
        if self._earlier is not None:
            self._earlier[dtype] = residual.copy()
        return residual


Compression = str | ErrorFeedback | None


def check_compression(
    compression: Any, op: str = "sum", dtype: DataType | None = None
) -> str | None:
    """Its name, for a call with this op and dtype."""
    if compression is None:
        return None
    is_named = isinstance(compression, str) and compression == "int8"
    if not (is_named or isinstance(compression, ErrorFeedback)):
        raise ValueError(f'compression must be None or "int8", not {brief(compression)}')
    if op not in ("sum", "avg"):
        raise ValueError(
            f'compression="int8" works with op="sum" and op="avg", not op="{op}". Leave it out.'
        )
    if dtype is not None and dtype.code not in _FLOATS:
        raise TypeError(
            f'compression="int8" is not defined for dtype {dtype.name}. Leave it out, or convert '
            "the array to float16, bfloat16, float32 or float64."
        )
    return "int8"


def residual_of(
    compression: Compression, layout: RankLayout, dtype: DataType, count: int
) -> NDArray[Any] | None:
    if isinstance(compression, ErrorFeedback):
        return compression.residual(layout, dtype, count)
    return None
