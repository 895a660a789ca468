"""The distributed optimizer behind every front end. It adds methods to the user's own optimizer."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

from kungfu import Group
from kungfu.torch._ledger import resolve_group
from kungfu.torch._reducer import Options, Reducer

_COMPRESSIONS = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}
_made: Counter[tuple[int, ...] | None] = Counter()
# By label, which is the same on every rank of an optimizer's group.
live_optimizers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Distributed:
    """What the wrapped optimizer gains. Other algorithms override `_step_together`."""

    param_groups: list[Any]
    _plain_class: type
    _reducer: Reducer
    _skips_synchronize = False
    _state_is_shared = True  # among the ranks, so that `join` may copy it

    def synchronize(self) -> None:
        """Makes every `.grad` final now, for clipping or inspection. Every rank must call it."""
        self._reduce(stepping=False, again=True)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, `step()` applies each `.grad` as it is, and talks to no other rank."""
        before, self._skips_synchronize = self._skips_synchronize, True
        try:
            yield
        finally:
            self._skips_synchronize = before

    @property
    def backward_passes_per_step(self) -> int | None:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int | None) -> None:
        if passes is not None:
            _check_count(passes, "backward_passes_per_step")
        self._reducer.passes_per_step = passes

    def step(self, *args: Any, **options: Any) -> Any:
        return self._step_together(super().step, *args, **options)  # type: ignore[misc]

    # Otherwise torch wraps this too, and runs the user's step hooks twice.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **options: Any) -> None:
        self._reducer.note_zero_grad()
        super().zero_grad(*args, **options)  # type: ignore[misc]

    @property
    def _step_supports_amp_scaling(self) -> Any:
        # GradScaler.step() reads this just before it looks for overflows, and offers no hook.
        # Reducing here makes every rank skip the same steps and keep the same scale.
        if not self._skips_synchronize:
            self._reduce(stepping=False)
            self._reducer.expect_skip_if_overflowed()
        return self._is_fused or self._must_step_after_overflow()

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: Any) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    @property
    def _is_fused(self) -> Any:
        """Whether the plain optimizer unscales and skips by itself."""
        inherited = getattr(super(), "_step_supports_amp_scaling", False)
        return vars(self).get("_step_supports_amp_scaling", inherited)

    def _must_step_after_overflow(self) -> bool:
        """For steps on local gradients, which the other ranks would otherwise wait in."""
        return False

    def __dir__(self) -> list[str]:
        # Debuggers read every attribute that is listed, on one rank.
        return [name for name in super().__dir__() if name != "_step_supports_amp_scaling"]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the plain optimizer."""
        return object.__new__, (self._plain_class,), self.__getstate__()

    def _reduce(self, **options: Any) -> float | None:
        group = self._reducer.group
        if group is not None and not group:
            return None
        return self._reducer.reduce(self.param_groups, **options)

    def _step_together(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._skips_synchronize:
            pass
        elif args and callable(args[0]):
            args = (self._reducing(args[0]), *args[1:])
        elif options.get("closure") is not None:
            options["closure"] = self._reducing(options["closure"])
        else:
            # A fused optimizer is stepped even after an overflow, and told to skip by itself.
            self._reduce(stepping=not getattr(self, "found_inf", None))
        result = step(*args, **options)
        self._reducer.note_step()
        return result

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A line search must see the same loss on every rank, as well as the same gradients."""

        def reducing_closure() -> Any:
            loss = closure()
            is_tensor = isinstance(loss, torch.Tensor) and loss.numel() == 1
            own = loss.item() if is_tensor else loss if isinstance(loss, int | float) else None
            combined = self._reduce(stepping=True, loss=own)
            if own is None or combined is None:
                return loss
            return torch.full_like(loss, combined) if is_tensor else combined

        return reducing_closure


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Any]] | None = None,
    *,
    op: str = "avg",
    compression: Any = None,
    backward_passes_per_step: int | None = None,
    predivide: float = 1.0,
    sparse_as_dense: bool = False,
    bucket_bytes: int = 16 << 20,
    group: Group | None = None,
) -> Any:
    """Makes `optimizer.step()` apply the average of all ranks' gradients, and returns `optimizer`.

    Call `synchronize()` first to clip or read the averaged gradients. `compression` is "fp16",
    "bf16", or an object with `compress` and `decompress`. `backward_passes_per_step` only says
    when reducing may begin; by default that is learnt from the step before.
    """
    if op not in ("avg", "sum", "min", "max", "prod"):
        raise ValueError(f'op must be "avg", "sum", "min", "max" or "prod", not {op!r}')
    if not (isinstance(predivide, int | float) and 0 < predivide < math.inf):
        raise ValueError(f"predivide must be a positive number, not {predivide!r}")
    if predivide != 1 and op not in ("avg", "sum"):
        raise ValueError(f'predivide needs op="avg" or op="sum", not op="{op}"')
    _check_count(bucket_bytes, "bucket_bytes")
    if backward_passes_per_step is not None:
        _check_count(backward_passes_per_step, "backward_passes_per_step")
    # Entries that a sparse gradient lacks can only be added up.
    as_dense = bool(sparse_as_dense) or op not in ("avg", "sum")
    options = Options(
        op, *_check_compression(compression), float(predivide), as_dense, bucket_bytes
    )
    distribute(optimizer, Distributed, named_parameters, group, options)
    optimizer.set_backward_passes_per_step(backward_passes_per_step)
    return optimizer


def distribute(
    optimizer: Any, mixin: type, named_parameters: Any, group: Group | None, options: Options
) -> None:
    """Changes the optimizer in place, so that its state, hooks and schedulers stay attached."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    if isinstance(optimizer, Distributed):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")
    names = _check_names(named_parameters)
    ranks = None if group is None else resolve_group(group).ranks
    _made[ranks] += 1
    label = f"optimizer {_made[ranks]}"
    if ranks is not None:
        label += f" of group {hash(ranks) & 0xFFFFFFFF:x}"
    optimizer._reducer = Reducer(label, names, group, options)
    plain: type = type(optimizer)
    optimizer.__class__ = _subclass(mixin, plain)
    live_optimizers[label] = optimizer
    # A scheduler has put a step on the instance, which goes straight to the plain class.
    if (patched := vars(optimizer).get("step")) is not None:
        owner = weakref.proxy(optimizer)
        optimizer.step = wraps(patched)(lambda *a, **k: owner._step_together(patched, *a, **k))


@cache
def _subclass(mixin: type, plain: type) -> type:
    return type(plain.__name__, (mixin, plain), {"_plain_class": plain})


def _check_count(value: Any, what: str) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")


def _check_compression(compression: Any) -> tuple[Any, Any]:
    if hasattr(compression, "compress") and hasattr(compression, "decompress"):
        return None, compression
    for name, dtype in _COMPRESSIONS.items():
        if compression in (name, dtype):
            return dtype, None
    raise ValueError(
        'compression must be None, "fp16", "bf16" or an object with compress and decompress, '
        f"not {compression!r}"
    )


def _check_names(named_parameters: Any) -> dict[Any, str]:
    if isinstance(named_parameters, Mapping):
        named_parameters = named_parameters.items()
    names: dict[Any, str] = {}
    for entry in () if named_parameters is None else named_parameters:
        if not (isinstance(entry, tuple) and len(entry) == 2 and torch.is_tensor(entry[1])):
            raise ValueError(
                "named_parameters must hold (name, parameter) pairs, as model.named_parameters() "
                f"does, but holds a {type(entry).__name__}"
            )
        names.setdefault(entry[1], str(entry[0]))
    return names
