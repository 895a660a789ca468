"""Builds one operation out of several, so that it takes a single place in the group's order."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kungfu.collective.operations import EngineRequest, Operation, Signature

T = TypeVar("T")


def amend(operation: Operation[T], **changes: Any) -> Operation[T]:
    """Changes fields of every request."""
    answer: Any = None
    while True:
        try:
            request = operation.send(answer)
        except StopIteration as stop:
            result: T = stop.value
            return result
        answer = yield request._replace(**changes)


def check_match(call: str, detail: str, op: str | None = None) -> Operation[None]:
    """A request with no data, which raises `MismatchError` if ranks differ in its arguments."""
    yield EngineRequest(Signature(call, op=op, detail=detail), is_last=False)


def for_each_pair(
    call: str, single: Callable[..., Operation[None]], outputs: Sequence[Any], inputs: Sequence[Any]
) -> Operation[None]:
    """Runs `single(output, input)` for one pair of tensors after another."""
    operations = [single(*pair) for pair in zip(outputs, inputs, strict=True)]
    if not operations:
        raise ValueError(f"{call} needs one or more tensors")
    if len(operations) > 1:
        yield from check_match(call, f"{len(operations)} tensors")
    yield from in_sequence(operations)


def in_sequence(operations: Sequence[Operation[None]]) -> Operation[None]:
    for operation in operations[:-1]:
        yield from amend(operation, is_last=False)
    yield from operations[-1]
