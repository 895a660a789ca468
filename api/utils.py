"""Small helpers for training scripts, under KungFu's names."""

__all__ = ["EMA"]


class EMA:
    """An exponential moving average: the first value, then `alpha * old + (1 - alpha) * new`.

    With `scale_cap`, a new value is first clamped to within that factor of the average.
    """

    def __init__(self, alpha: float, scale_cap: float | None = None) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha is {alpha!r}, but must be from 0 to 1.")
        if scale_cap is not None and not scale_cap >= 1:
            raise ValueError(f"scale_cap is {scale_cap!r}, but must be 1 or more, or None.")
        self._alpha = alpha
        self._scale_cap = scale_cap
        self._value: float | None = None

    def update(self, x: float) -> float:
        """Returns the new average."""
        old = self._value
        # No factor leads away from zero, so a cap would hold the average there for ever.
        if old and self._scale_cap is not None:
            low, high = sorted((old / self._scale_cap, old * self._scale_cap))
            x = min(max(x, low), high)
        self._value = x if old is None else self._alpha * old + (1 - self._alpha) * x
        return self._value

    def get(self) -> float | None:
        """None before the first update."""
        return self._value

    def reset(self) -> None:
        self._value = None
