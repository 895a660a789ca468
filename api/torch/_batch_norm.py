"""Batch normalisation over all ranks' batches, in plain torch operations, for any device."""

from typing import Any
from weakref import WeakSet

import torch

from kungfu import Group
from kungfu._core import ObjectIdentity, check_group, resolve_group
from kungfu._frameworks._torch_private import BatchNormBase
from kungfu.torch._calls._tracker import CallTracker, tracker_of

_layers: "WeakSet[SyncBatchNorm]" = WeakSet()


class _Shared:
    """Lets `copy.deepcopy(model)` keep the group. Saved models hold this class's name."""

    def __init__(self, group: Group | None) -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


class SyncBatchNorm(BatchNormBase):  # type: ignore[misc]
    """`BatchNorm1d`, `2d` or `3d` on the ranks' batches together. They may differ in size."""

    def __init__(self, *args: Any, group: Group | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._members = _Shared(check_group(group))
        self._identity = ObjectIdentity("SyncBatchNorm")
        _layers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        # A copy is another layer, and a saved model must not name the identity's class.
        return {key: x for key, x in super().__getstate__().items() if key != "_identity"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._identity = ObjectIdentity("SyncBatchNorm")
        _layers.add(self)

    @classmethod
    def convert(cls, module: Any, *, group: Group | None = None) -> Any:
        """Returns `module` with every batch norm replaced. Parameters and buffers are kept."""
        if not isinstance(module, BatchNormBase):
            # Not named_children(), which lists a layer only once however often it is used.
            for name, child in list(module.named_modules(remove_duplicate=False)):
                if name and "." not in name:
                    module.add_module(name, cls.convert(child, group=group))
            return module
        plain = BatchNormBase, torch.nn.SyncBatchNorm, SyncBatchNorm
        if all(type(module).forward is not kind.forward for kind in plain):
            raise TypeError(
                f"a {type(module).__name__} has a forward() of its own, which converting would "
                "drop. Build that layer from a SyncBatchNorm instead."
            )
        if any(map(torch.nn.parameter.is_lazy, (module.weight, module.running_mean))):
            raise ValueError("this lazy batch norm has no size yet. Run a forward pass first.")
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        converted = cls(module.num_features, *options, group=group)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(converted, name, getattr(module, name))
        return converted.train(module.training)

    def _check_input_dim(self, input: Any) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [batch, {self.num_features}, ...], "
                f"but got {list(input.shape)}"
            )

    def forward(self, input: Any) -> Any:
        group = self._members.group
        if not self.training or resolve_group(group).size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        tracker = tracker_of(group)
        name = tracker.name_of(self._identity)
        count, mean, variance = _statistics(tracker, name, input.detach())
        if count == 1:
            raise ValueError("Expected more than 1 value per channel, on all ranks together")
        if self.track_running_stats and self.running_mean is not None:
            self.num_batches_tracked.add_(1)
            rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            if count:
                unbiased = variance * (count / (count - 1))
                self.running_mean.data.lerp_(mean.to(self.running_mean), rate)
                self.running_var.data.lerp_(unbiased.to(self.running_var), rate)
        dtype = _working_dtype(input)
        moments = mean.to(dtype), (variance + self.eps).rsqrt().to(dtype)
        origin = tracker, f"the gradient of {tracker.count_forward(name)} of {name}"
        return _NormalizeFunction.apply(input, self.weight, self.bias, *moments, count, origin)


def running_statistics(parameters: list[Any]) -> list[Any]:
    """The buffers of the layers that have one of `parameters` as their weight, in that order."""
    buffers = {id(layer.weight): list(layer.buffers()) for layer in _layers}
    return [buffer for parameter in parameters for buffer in buffers.get(id(parameter), ())]


def _working_dtype(x: Any) -> Any:
    return torch.promote_types(x.dtype, torch.float32)


def _other_axes(x: Any) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(values: Any, x: Any) -> Any:
    return values.view(-1, *[1] * (x.dim() - 2))


def _statistics(tracker: CallTracker, name: str, x: Any) -> tuple[int, Any, Any]:
    """The count, mean and variance over all ranks."""
    # Raw moments add up, so one all-reduce does. Float64 absorbs their cancellation.
    sums = x.new_zeros((3, x.shape[1]), dtype=torch.float64)
    if x.numel():
        moments = torch.var_mean(x.to(_working_dtype(x)), _other_axes(x), correction=0)
        variance, mean = (moment.double() for moment in moments)
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
        sums *= x.numel() // x.shape[1]
    tracker.run("all_reduce", sums, out=sums, purpose=name)
    count = int(sums[0, 0])
    mean, mean_square = sums[1:] / max(count, 1)
    return count, mean, (mean_square - mean * mean).clamp_min(0)


class _NormalizeFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, x: Any, weight: Any, bias: Any, mean: Any, scale: Any, count: int, origin: Any
    ) -> Any:
        gain = scale if weight is None else scale * weight
        context.save_for_backward(x, mean, scale, gain)
        context.count, context.origin = count, origin
        y = (x - _per_channel(mean, x)).mul_(_per_channel(gain, x))
        return (y if bias is None else y.add_(_per_channel(bias, x))).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, grad: Any) -> Any:
        x, mean, scale, gain = context.saved_tensors
        normalized = (x - _per_channel(mean, x)).mul_(_per_channel(scale, x))
        grad, axes = grad.to(mean.dtype), _other_axes(x)
        sums = torch.stack([(grad * normalized).sum(axes), grad.sum(axes)])
        wants_x, wants_weight, wants_bias = context.needs_input_grad[:3]
        x_grad = None
        if wants_x:
            tracker, purpose = context.origin
            slope, offset = tracker.run("all_reduce", sums, purpose=purpose) / max(context.count, 1)
            tracker.count_backward()
            x_grad = normalized.mul_(_per_channel(-slope, x)).add_(grad)
            x_grad.sub_(_per_channel(offset, x)).mul_(_per_channel(gain, x))
        # The optimizer reduces these two, like any other parameter's gradient.
        own = sums[0] if wants_weight else None, sums[1] if wants_bias else None
        return x_grad, *own, None, None, None, None
