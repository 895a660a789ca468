"""Horovod's elastic states for TensorFlow."""

from collections.abc import Iterable
from typing import Any

from kungfu.horovod._elastic import ObjectState, State, run
from kungfu.horovod.keras.elastic import KerasState as TensorFlowKerasState

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    """Keeps a list of variables, and the attributes named here."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        if variables is None:
            raise ValueError("TensorFlow 2 has no list of global variables. Pass variables.")
        super().__init__(variables=list(variables), **kwargs)
