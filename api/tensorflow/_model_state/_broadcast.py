"""Overwrites variables with those of one rank."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any

from kungfu import Group, MismatchError
from kungfu._core import join_world
from kungfu.tensorflow._checks._drift import unresolved
from kungfu.tensorflow._host_calls import _any_backend as _host
from kungfu.tensorflow._model_state._layers import read_extras, write_extras
from kungfu.tensorflow._updates._rule import optimizers_of, places_trained_by, rules_of


@_host.plain_python
def broadcast_variables(
    variables: Iterable[Any], root: int = 0, group: Callable[[], Group] = join_world
) -> None:
    """Works on Keras and TensorFlow variables, in eager code and in `tf.function`."""
    variables = list(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"expected variables, not a {type(variable).__name__}")
    replicas = [getattr(variable, "_kungfu_sum_of", None) for variable in variables]

    def exchange(*arrays: Any) -> list[Any]:
        # A rank that has yet to enter an elastic job gets its variables from the State.
        if not (members := group()):
            return [x.copy() for x in arrays]
        if not members.consensus(_listing(arrays)):
            raise MismatchError(
                f"The ranks' variables differ: rank {members.rank()} has {len(arrays)}, "
                f"{_listing(arrays):.200}. Build the same model and optimizer on every rank first."
            )
        values = [members.broadcast(x, root=root) for x in arrays]
        unresolved.clear()
        # Gradients that this rank has accumulated would otherwise be lost.
        return [
            own.copy() if replica and replica.has_own_sums else value
            for replica, own, value in zip(replicas, arrays, values, strict=True)
        ]

    for variable, value in zip(variables, _host.call(exchange, variables, variables), strict=True):
        variable.assign(value)


def broadcast_model(model: Any, root: int, group: Callable[[], Group]) -> None:
    """Leaves out the states of random generators, so that ranks keep their own dropout masks."""
    _host.settle()
    members, variables, optimizers = group(), list(model.weights), optimizers_of(model)
    # The root may have loaded a checkpoint, or the others may have only just joined.
    built = {name: places_trained_by(x, model) for name, x in optimizers.items() if x.built}
    everyones = members.all_gather_object(built)
    for name, optimizer in optimizers.items():
        places = next((theirs[name] for theirs in everyones if name in theirs), None)
        if places and not optimizer.built and max(places) < len(model.weights):
            optimizer.build([model.weights[place] for place in places])
        variables += optimizer.variables
    broadcast_variables(variables, root, group)
    _name_afresh(model)
    extras = read_extras(model, with_vocabularies=True) if members.rank() == root else None
    write_extras(model, members.broadcast_object(extras, root=root))


def _name_afresh(model: Any) -> None:
    """An object's first call is special, and the root may have loaded new ones in mid-run."""
    for rule, _ in rules_of(model):
        rule.replica.identity = copy(rule.replica.identity)
    for layer in model._flatten_layers():
        if hasattr(layer, "_kungfu_identity"):
            layer._kungfu_identity = copy(layer._kungfu_identity)


def _listing(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
