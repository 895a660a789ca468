"""Helpers for torch optimizers, which `kungfu.torch` and `kungfu.elastic` share."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from kungfu._frameworks._torch_tensors import refuse_subclass

# Each live `DistributedOptimizer`, and a weak proxy of its `GradientReducer`.
reducers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, sys.modules["torch"].optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")


def check_parameters(optimizer: Any) -> None:
    for index, parameter in enumerate(parameters_of(optimizer)):
        if not sys.modules["torch"].nn.parameter.is_lazy(parameter):
            refuse_subclass(parameter, f"the optimizer's parameter {index}")


def load_optimizer(optimizer: Any, state: Any) -> None:
    """As `load_state_dict`, but keeps the group objects and the dtypes of the state."""
    torch = sys.modules["torch"]
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    # Loading makes new groups, and a script may hold the old ones to set their rates.
    for group, loaded in zip(groups, list(map(dict, optimizer.param_groups)), strict=True):
        group.clear()
        group.update(loaded)
    optimizer.param_groups = groups
    # Loading casts state to its parameter's dtype, after which this rank would round differently.
    for sent, own in zip(state["param_groups"], optimizer.param_groups, strict=True):
        for index, parameter in zip(sent["params"], own["params"], strict=True):
            for key, value in state["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if torch.is_tensor(value) and getattr(loaded, "dtype", value.dtype) != value.dtype:
                    optimizer.state[parameter][key] = value.to(loaded.device)
