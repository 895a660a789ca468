"""Variables that each rank keeps for itself, such as its shard of an embedding."""

from collections.abc import Iterable
from typing import Any

import keras


def unwrapped(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras, since a script may name either."""
    is_wrapper = isinstance(variable, keras.Variable) and keras.backend.backend() == "tensorflow"
    return variable.value if is_wrapper else variable


class LocalVariables:
    """Those that one optimizer, tape or callback leaves alone."""

    def __init__(self, variables: Iterable[Any] = ()) -> None:
        self._by_id: dict[int, Any] = {}
        for variable in variables:
            self.add(variable)

    def add(self, variable: Any) -> None:
        variable = unwrapped(variable)
        if hasattr(variable, "assign"):  # A tape also watches tensors.
            variable._kungfu_is_local = True
        self._by_id[id(variable)] = variable

    def __contains__(self, variable: Any) -> bool:
        return bool(self._by_id) and id(unwrapped(variable)) in self._by_id

    def __bool__(self) -> bool:
        return bool(self._by_id)


def may_differ(variable: Any) -> bool:
    """Whether anything has declared it local."""
    return hasattr(unwrapped(variable), "_kungfu_is_local")
