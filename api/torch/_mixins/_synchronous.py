"""The distributed optimizer behind every front end. It adds methods to the user's own optimizer."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kungfu import Group
from kungfu._frameworks._torch_optimizers import reducers
from kungfu.torch._calls._tracker import resolve_group
from kungfu.torch._mixins._base import Wrapped, check_names, check_optimizer, wrap
from kungfu.torch._reduction._reducer import Options, Reducer

_COMPRESSIONS = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}
_made: Counter[tuple[int, ...] | None] = Counter()


class Distributed(Wrapped):
    """What the wrapped optimizer gains. Other algorithms override `_step_together`."""

    _reducer: Reducer
    _skips_synchronize = False
    _state_is_shared = True  # among the ranks, so that `join` may copy it

    def synchronize(self) -> None:
        """Makes every `.grad` final now, for clipping or inspection. Every rank must call it."""
        self._reduce(stepping=False, again=True)

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside, `step()` applies each `.grad` as it is, and reduces nothing."""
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

    @property
    def _is_one_process(self) -> bool:
        group = self._reducer.group
        return group is None or (bool(group) and group.size() > 1)

    def _reduce(self, **options: Any) -> float | None:
        group = self._reducer.group
        if group is not None and not group:
            return None
        return self._reducer.reduce(self, **options)

    def _step_together(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._skips_synchronize:
            if self._is_one_process:
                self._reducer.skip(self)
        elif args and callable(args[0]):
            args = (self._reducing(args[0]), *args[1:])
        elif options.get("closure") is not None:
            options["closure"] = self._reducing(options["closure"])
        else:
            # A fused optimizer is stepped even after an overflow, and told to skip by itself.
            self._reduce(stepping=not getattr(self, "found_inf", None))
        result = step(*args, **options)
        self._reducer.note_step(self)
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

    Call `synchronize()` first to clip or to read the averaged gradients. `compression` is "fp16",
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
    check_optimizer(optimizer)
    names = check_names(named_parameters)
    ranks = None if group is None else resolve_group(group).ranks
    _made[ranks] += 1
    label = f"optimizer {_made[ranks]}"
    if ranks is not None:
        label += f" of group {hash(ranks) & 0xFFFFFFFF:x}"
    optimizer._reducer = Reducer(label, names, group, options)
    optimizer._watches = optimizer._reducer.watches
    wrap(optimizer, mixin)
    reducers[optimizer] = weakref.proxy(optimizer._reducer)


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
