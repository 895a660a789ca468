"""The adapters for PyTorch's optimizers and gradient scalers."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

from kungfu._frameworks._torch_optimizers import load_optimizer, parameters_of, reducers
from kungfu._frameworks._torch_private import forget_unscaling
from kungfu.elastic._snapshots._adapters._base import ObjectAdapter, ParameterNames
from kungfu.elastic._snapshots._adapters._gradients import GradientAdapter


class OptimizerAdapter(GradientAdapter):
    """Also keeps the parameter groups, and the values of parameters that no other field holds."""

    def __init__(self, target: Any, parameters: ParameterNames) -> None:
        super().__init__(target, parameters)
        self._names = parameters
        self._groups = [(group, list(group["params"])) for group in target.param_groups]
        known = parameters.by_id
        self.extra_tensors = {i: p for i, p in enumerate(self.parameters()) if id(p) not in known}

    @staticmethod
    def handles(x: Any) -> bool:
        return isinstance(x, torch.optim.Optimizer)

    def parameters(self) -> list[Any]:
        return parameters_of(self.target)

    def load(self, state: Any) -> None:
        load_optimizer(self.target, state)

    def load_extra_tensors(self, tensors: dict[int, Any]) -> None:
        trained = self.parameters()
        for index, tensor in tensors.items():
            if trained[index].shape != tensor.shape:
                raise ValueError(f"its parameter {index} had the shape {list(tensor.shape)}")
            trained[index].detach().copy_(tensor.detach())

    def late_tensors(self) -> list[Any]:
        # Another library's optimizer may read the values as it loads them.
        methods = type(self.target).load_state_dict, type(self.target).__setstate__
        if not all(method.__module__.startswith("torch.optim.") for method in methods):
            return []
        entries = [each for each in self.target.state.values() if isinstance(each, dict)]
        return [x for entry in entries for x in entry.values() if torch.is_tensor(x)]

    def hold_back(self, wait: Callable[[], None]) -> Callable[[], None]:
        optimizer, state = self.target, self.target.state

        def arrive() -> Any:
            wait()
            undo()
            return state

        def undo() -> None:
            if isinstance(optimizer.state, _ArrivingState):
                optimizer.state = state

        optimizer.state = _ArrivingState(arrive)
        return undo

    def settings(self) -> dict[str, Any]:
        """Adds "groups": each group's parameters by name, with None for one that no field holds."""
        names = self._names.by_id
        groups = [[names.get(id(p)) for p in members] for _, members in self._groups]
        return super().settings() | {"groups": groups}

    def restore_settings(self) -> None:
        self._regroup(self._groups)

    def apply_settings(self, settings: dict[str, Any], *, is_training: bool) -> None:
        super().apply_settings(settings, is_training=is_training)
        groups, unnamed = [], iter(self.extra_tensors.values())
        for number, names in enumerate(settings.get("groups", ())):
            members = [self._names.by_name.get(x) if x else next(unnamed, None) for x in names]
            if any(parameter is None for parameter in members):
                raise ValueError(
                    "training has given it a parameter that this rank lacks. Make every "
                    "parameter at the start, in a model or a field of the State"
                )
            groups.append((self._groups[number][0] if number < len(self._groups) else {}, members))
        if groups:
            self._regroup(groups)

    def on_rollback(self) -> None:
        self._reset_reducer()
        super().on_rollback()

    def on_new_membership(self) -> None:
        self._reset_reducer()
        super().on_new_membership()

    def _reset_reducer(self) -> None:
        if self.target in reducers:
            reducers[self.target].reset()

    def _regroup(self, groups: list[tuple[dict[str, Any], list[Any]]]) -> None:
        """Sets the groups and their members. Loading the state then brings their options."""
        for group, members in groups:
            group.setdefault("params", [])[:] = members
        self.target.param_groups[:] = [group for group, _ in groups]


class _ArrivingState(UserDict[Any, Any]):
    """Stands in for an optimizer's `state`. Every method of a `UserDict` goes through `data`."""

    def __init__(self, arrive: Callable[[], Any]) -> None:
        self._arrive = arrive

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self._arrive()

    def __missing__(self, key: Any) -> Any:
        return self.data[key]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.__reduce_ex__(protocol)


class ScalerAdapter(ObjectAdapter):
    @staticmethod
    def handles(x: Any) -> bool:
        return isinstance(x, torch.amp.GradScaler)

    def load(self, state: Any) -> None:
        # A disabled one saves nothing, and an enabled one refuses to load that.
        if state:
            self.target.load_state_dict(state)

    def on_rollback(self) -> None:
        # Otherwise it refuses the next step's unscale_().
        forget_unscaling(self.target)
