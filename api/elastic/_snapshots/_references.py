"""Weak references to any value, lists and dicts included."""

import sys
import weakref
from collections.abc import Callable
from typing import Any


class _CountingReference:
    """Acts as a weak reference: it drops its value once it finds that nothing else holds it."""

    def __init__(self, value: Any) -> None:
        self._held = [value]

    def __call__(self) -> Any:
        # The list's own reference, and the argument.
        if self._held and sys.getrefcount(self._held[0]) <= 2:
            del _counted[id(self._held.pop())]
        return self._held[0] if self._held else None


# One for each value, or each would count the others as its users.
_counted: weakref.WeakValueDictionary[int, _CountingReference] = weakref.WeakValueDictionary()


def weak_reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return _counted.setdefault(id(value), _CountingReference(value))


def release_unused() -> None:
    """Frees the lists and dicts that only these references still hold."""
    for reference in list(_counted.values()) if _counted else ():
        reference()
