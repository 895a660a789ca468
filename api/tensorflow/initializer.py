"""Starts every rank from rank 0's weights."""

from collections.abc import Iterable
from typing import Any

from kungfu.tensorflow._model_state import _broadcast
from kungfu.tensorflow.callbacks import BroadcastGlobalVariablesCallback

__all__ = ["BroadcastGlobalVariablesCallback", "broadcast_variables"]


def broadcast_variables(variables: Iterable[Any]) -> None:
    """Overwrites the variables with those of rank 0."""
    _broadcast.broadcast_variables(variables)
