"""Carries our errors through compiled code, which keeps only their text."""

from collections.abc import Iterator
from contextlib import contextmanager

_latest: Exception | None = None


@contextmanager
def recording_errors() -> Iterator[None]:
    """Keeps the error of Python code that a compiled function calls."""
    global _latest
    try:
        yield
    except Exception as error:
        _latest = error
        raise


@contextmanager
def original_errors() -> Iterator[None]:
    """Raises KungFu's own error in place of the one that `tf.function` or `jax.jit` made of it.

    It is a context manager, and `@original_errors()` is a decorator.
    """
    global _latest
    try:
        yield
    except Exception as error:
        original = _latest
        if original is None or f"{type(original).__name__}: {original}" not in str(error):
            raise
        _latest = None
        raise original from original.__cause__
