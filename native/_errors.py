"""The root of the package's errors. It lives in the lowest layer so that all can raise it."""


class KungFuError(RuntimeError):
    """Communication failed. A wrong argument is a `TypeError` or `ValueError` instead."""

    ranks: tuple[int, ...] = ()  # those at fault, where known
