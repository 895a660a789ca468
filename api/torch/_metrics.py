"""Averages of losses and scores over the ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from kungfu import Group, MismatchError
from kungfu.torch._calls._tracker import tracker_of


def average_metrics(metrics: Any, weight: float = 1.0, *, group: Group | None = None) -> Any:
    """The weighted mean over ranks of a number, a tensor, or a dict of them.

    Pass the rank's number of samples as `weight`. A rank of weight 0 does not count, even if its
    values are NaN, and neither does one that has joined.
    """
    weight = float(weight)
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be a number of at least 0, not {weight}")
    named = dict(metrics) if isinstance(metrics, Mapping) else {"the metric": metrics}
    values = {key: _as_tensor(key, named[key]) for key in sorted(named, key=str)}
    shapes = {str(key): list(value.shape) for key, value in values.items()}
    header = torch.tensor([weight], dtype=torch.float64, device="cpu")
    parts = [(x * weight if weight else torch.zeros_like(x)).ravel() for x in values.values()]
    try:
        purpose = f"the metrics {shapes}"
        sums = tracker_of(group).run("all_reduce", torch.cat([header, *parts]), purpose=purpose)
    except MismatchError as error:
        message = f"Ranks passed different metrics, or not all did.\n{error}"
        raise MismatchError(message, error.calls) from None
    means = (sums[1:] / sums[0]).split([part.numel() for part in parts])
    for (key, value), mean in zip(values.items(), means, strict=True):
        own, mean = named[key], mean.view(value.shape)
        if isinstance(own, torch.Tensor):
            named[key] = mean.to(own.device, own.dtype if own.is_floating_point() else None)
        else:
            named[key] = mean.tolist()
    return named if isinstance(metrics, Mapping) else named["the metric"]


def _as_tensor(key: Any, value: Any) -> Any:
    try:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{key} must be a number or a tensor, not {value!r}") from None
