"""Overwrites variables with those of one rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kungfu import Group, MismatchError, _state
from kungfu.tensorflow import _host


@_host.plain_python
def broadcast_variables(
    variables: Iterable[Any], root: int = 0, group: Callable[[], Group] = _state.join
) -> None:
    """Works on Keras and TensorFlow variables, in eager code and in `tf.function`."""
    variables = list(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"expected variables, not a {type(variable).__name__}")

    def exchange(*arrays: Any) -> list[Any]:
        # A rank that has yet to enter an elastic job gets its variables from the State.
        if not (members := group()):
            return [x.copy() for x in arrays]
        if not members.consensus(_listing(arrays)):
            raise MismatchError(
                f"The ranks' variables differ: rank {members.rank()} has {len(arrays)}, "
                f"{_listing(arrays):.200}. Build the same model and optimizer on every rank first."
            )
        return [members.broadcast(x, root=root) for x in arrays]

    for variable, value in zip(variables, _host.call(exchange, variables, variables), strict=True):
        variable.assign(value)


def broadcast_model(
    model: Any, optimizer: Any, root: int = 0, group: Callable[[], Group] = _state.join
) -> None:
    """Leaves out the states of random generators, so that ranks keep their own dropout masks."""
    _host.settle()
    variables = list(model.weights)
    if optimizer is not None:
        # The root may have loaded a checkpoint, or the others may have only just joined.
        if group().all_reduce(np.array(bool(optimizer.built)), op="max") and not optimizer.built:
            optimizer.build(model.trainable_variables)
        variables += optimizer.variables
    broadcast_variables(variables, root, group)


def _listing(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
