"""Checks of the arguments and saved states of samplers, queues and checkpoints."""

import operator
from collections.abc import Mapping
from typing import Any


def check_integer(value: Any, what: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{what} must be at least {least}, not {value!r}")
    return operator.index(value)


def check_format(state: Any, name: str) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != name:
        raise ValueError(f"this is not what a {name}'s state_dict() returns")
    if state["version"] != 1:
        raise ValueError(
            f"this {name} was saved in format {state['version']}, but this release of KungFu reads "
            "only format 1. Upgrade kungfu-collective."
        )
