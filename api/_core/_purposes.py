"""Keeps the calls that are made for one object from pairing with those made for another.

Unnamed calls match by order, so two layers of one shape would match each other. A purpose is part
of what ranks compare, like the shape, and so costs no round of its own.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from kungfu._core._group import Group, core_of
from kungfu.collective import MismatchError, operations
from kungfu.collective.engine import Task

_made: Counter[str] = Counter()
_numbered: WeakKeyDictionary[Group, Counter[str]] = WeakKeyDictionary()


def calls_for(group: Group, purpose: str) -> Group:
    """The group's collectives, which match only those that other ranks make for `purpose`.

    Each new purpose compiles a program, so it should not change from step to step.
    """
    return cast(Group, _CallsFor(group, purpose))


class _CallsFor:
    """Forwards to a group, and adds the purpose to each collective."""

    def __init__(self, group: Group, purpose: str) -> None:
        self._group, self._purpose = group, purpose

    def __getattr__(self, name: str) -> Any:
        if (collective := name.removesuffix("_async")) not in vars(operations):
            return getattr(self._group, name)
        return partial(self._call, getattr(operations, collective), collective != name)

    def _call(self, collective: Any, background: bool, /, *args: Any, **options: Any) -> Any:
        engine = core_of(self._group).engine
        operation = _with_purpose(collective(engine.layout, *args, **options), self._purpose)
        task = Task(engine, operation)
        return task.run_in_background() if background else task.run()


def _with_purpose(operation: operations.Operation[Any], purpose: str) -> operations.Operation[Any]:
    first = next(operation)
    signature = first.signature._replace(call=f"{first.signature.call} for {purpose}")
    request = first._replace(signature=signature)
    try:
        while True:
            request = operation.send((yield request))
    except StopIteration as stop:
        return stop.value


class ObjectIdentity:
    """Names an object, such as a layer, so that its counterparts on other ranks have that name.

    Objects are numbered in the order of their first use in a group. The order of making would not
    do, since a joiner, or a rank that keeps a copy for itself, has made more or fewer. It does show
    when ranks begin with different objects.
    """

    def __init__(self, kind: str) -> None:
        _made[kind] += 1
        self._kind, self._number = kind, _made[kind]
        self._numbering: Counter[str] | None = None
        self._name = ""

    def __reduce__(self) -> Any:
        """Gives each copy, and each unpickled object, a number of its own."""
        return ObjectIdentity, (self._kind,)

    def name(self, group: Group, gather: Callable[[Any, str], Any] | None = None) -> str:
        """Its name in `group`. The first use there is a collective call.

        `gather(rows, purpose)` may replace the all-gather that joins the ranks' rows.
        """
        if (numbering := _numbered.setdefault(group, Counter())) is not self._numbering:
            own, purpose = np.array([self.creation_order()]), f"the first use of one {self._kind}"
            if gather is None:
                orders = calls_for(group, purpose).all_gather(own, concat=True)
            else:
                orders = gather(own, purpose)
            self.check(orders.tolist())
            numbering[self._kind] += 1
            self._numbering, self._name = numbering, f"{self._kind} {numbering[self._kind]}"
        return self._name

    def creation_order(self) -> tuple[int, int]:
        """Its number among those of its kind that this process has made, and their count."""
        return self._number, _made[self._kind]

    def check(self, orders: Iterable[Sequence[int]]) -> None:
        """Raises if ranks that have made equally many objects are using different ones."""
        numbers: dict[int, int] = {}
        for number, count in orders:
            if (other := numbers.setdefault(count, number)) != number:
                raise MismatchError(
                    f"Each {self._kind} works with its counterparts on the other ranks, but of "
                    f"the {count} that they made, one rank uses number {other} and another number "
                    f"{number}.\nEvery rank must make and use them in the same order."
                )


def reset_numbering(group: Group) -> None:
    """Numbers objects anew at their next use. Every rank calls it, after some have missed uses."""
    _numbered.pop(group, None)
