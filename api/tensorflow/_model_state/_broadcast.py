"""Overwrites variables with those of one rank."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any

from kungfu import Group, MismatchError
from kungfu._core import join_world
from kungfu.tensorflow._checks import early_drift
from kungfu.tensorflow._host_calls._any_backend import host_call, plain_python, wait_for_jax
from kungfu.tensorflow._internals._keras import all_layers, slots_of
from kungfu.tensorflow._model_state._layers import read_layer_states, write_layer_states
from kungfu.tensorflow._models import innermost, optimizers_of, synchronized_layers, trained_indices
from kungfu.tensorflow._tensors import assign
from kungfu.tensorflow._updates._rule import rules_of


@plain_python
def broadcast_variables(
    variables: Iterable[Any], root: int = 0, group: Callable[[], Group] = join_world
) -> None:
    """Broadcasts Keras or TensorFlow variables, in eager code or in `tf.function`."""
    variables = list(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"expected variables, not a {type(variable).__name__}")
    all_checks = [getattr(variable, "_kungfu_sum_of", None) for variable in variables]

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
        early_drift.clear()
        # Gradients that this rank has accumulated would otherwise be lost.
        return [
            own.copy() if checks and checks.has_unsent_passes else value
            for checks, own, value in zip(all_checks, arrays, values, strict=True)
        ]

    assign(variables, host_call(exchange, variables, variables))


def broadcast_model(
    model: Any, root: int, group: Callable[[], Group], is_local: Callable[[Any], bool]
) -> None:
    """Broadcasts all but the local variables, and the random generators for dropout masks."""
    wait_for_jax()
    members, variables, optimizers = group(), list(model.weights), optimizers_of(model)
    # The root may have loaded a checkpoint, or the others may have only just joined.
    built = {name: trained_indices(x, model) for name, x in optimizers.items() if x.built}
    everyones = members.all_gather_object(built)
    for name, optimizer in optimizers.items():
        indices = next((theirs[name] for theirs in everyones if name in theirs), None)
        if indices and not optimizer.built and max(indices) < len(model.weights):
            optimizer.build([model.weights[index] for index in indices])
        local_slots = set(map(id, slots_of(innermost(optimizer), is_local)))
        variables += [x for x in optimizer.variables if id(x) not in local_slots]
    broadcast_variables([x for x in variables if not is_local(x)], root, group)
    _renew_identities(model)
    states = read_layer_states(model, with_vocabularies=True) if members.rank() == root else None
    states, layers = members.broadcast_object(states, root=root), all_layers(model)
    shared = [index for index, x in enumerate(layers) if not any(map(is_local, x.weights))]
    write_layer_states(model, {index: states[index] for index in shared if index in states})


def _renew_identities(model: Any) -> None:
    """Makes each next call a first use on all ranks, since the root may have loaded new objects."""
    for rule, _ in rules_of(model):
        rule.checks.identity = copy(rule.checks.identity)
    for layer in synchronized_layers(model):
        layer._kungfu_identity = copy(layer._kungfu_identity)


def _listing(arrays: Sequence[Any]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
