"""`DistributedOptimizer`: synchronous training, for `kungfu.torch` and Horovod alike."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from kungfu import Group
from kungfu._core import check_compression, check_group
from kungfu._frameworks._torch_optimizers import reducers
from kungfu.torch._mixins._base import OptimizerMixin, check_wrappable, wrap
from kungfu.torch._reduction._bucket import ReductionOptions
from kungfu.torch._reduction._reducer import GradientReducer

BUCKET_BYTES = 16 << 20
_COMPRESSIONS = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}
_made: Counter[tuple[int, ...] | None] = Counter()


class SynchronousMixin(OptimizerMixin):
    """Combines the ranks' gradients before each step."""

    _reducer: GradientReducer
    _skips_synchronize = False
    _learnt_passes: int | None = None  # the value of `backward_passes_per_step` that is no hint

    def synchronize(self) -> None:
        """Makes every `.grad` final now, for clipping or inspection. Every rank must call it."""
        self._reducer.reduce(self, stepping=False, again=True)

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
        return self._reducer.passes_per_step or self._learnt_passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int | None) -> None:
        if passes is not None:
            check_positive(passes, "backward_passes_per_step")
        self._reducer.passes_per_step = None if passes == self._learnt_passes else passes

    def set_backward_passes_per_step(self, passes: int | None) -> None:
        self.backward_passes_per_step = passes

    def zero_grad(self, *args: Any, **options: Any) -> None:
        self._reducer.note_zero_grad()
        super().zero_grad(*args, **options)  # type: ignore[misc]

    def _before_scaler_step(self) -> Any:
        # Reducing here makes every rank skip the same steps and keep the same scale.
        if not self._skips_synchronize:
            self._reducer.reduce(self, stepping=False)
            self._reducer.note_any_overflow()
        return self._is_fused

    @property
    def _is_synchronous(self) -> bool:
        group = self._reducer.group
        return group is None or (bool(group) and group.size() > 1)

    def _take_step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._skips_synchronize:
            self._reducer.skip(self)
        elif args and callable(args[0]):
            args = (self._reducing(args[0]), *args[1:])
        elif options.get("closure") is not None:
            options["closure"] = self._reducing(options["closure"])
        else:
            # A fused optimizer is stepped even after an overflow, and told to skip by itself.
            self._reducer.reduce(self, stepping=not getattr(self, "found_inf", None))
        result = step(*args, **options)
        self._reducer.note_step(self)
        return result

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Makes a closure combine its gradients, and its loss too, so that line searches agree."""

        def reducing_closure() -> Any:
            loss = closure()
            is_tensor = isinstance(loss, torch.Tensor) and loss.numel() == 1
            own = loss.item() if is_tensor else loss if isinstance(loss, int | float) else None
            combined = self._reducer.reduce(self, stepping=True, loss=own)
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
    bucket_bytes: int = BUCKET_BYTES,
    group: Group | None = None,
) -> Any:
    """Makes `optimizer.step()` apply the average of all ranks' gradients, and returns `optimizer`.

    Call `synchronize()` first to clip or to read the averaged gradients. `compression` is "int8",
    "fp16", "bf16", or an object with `compress` and `decompress`. `backward_passes_per_step` only
    says when reducing may begin; by default that is learnt from the step before.
    """
    options = reduction_options(op, compression, predivide, sparse_as_dense, bucket_bytes)
    passes = backward_passes_per_step
    return distribute(optimizer, SynchronousMixin, named_parameters, group, options, passes)


def reduction_options(
    op: str, compression: Any, predivide: float, sparse_as_dense: bool, bucket_bytes: int
) -> ReductionOptions:
    if op not in ("avg", "sum", "min", "max", "prod"):
        raise ValueError(f'op must be "avg", "sum", "min", "max" or "prod", not {op!r}')
    if not (isinstance(predivide, int | float) and 0 < predivide < math.inf):
        raise ValueError(f"predivide must be a positive number, not {predivide!r}")
    if predivide != 1 and op not in ("avg", "sum"):
        raise ValueError(f'predivide needs op="avg" or op="sum", not op="{op}"')
    check_positive(bucket_bytes, "bucket_bytes")
    # Entries that a sparse gradient lacks can only be added up.
    as_dense = bool(sparse_as_dense) or op not in ("avg", "sum")
    if is_int8 := isinstance(compression, str) and compression == "int8":
        check_compression(compression, op)
    dtype, compressor = _check_compression(None if is_int8 else compression)
    return ReductionOptions(
        op, dtype, compressor, float(predivide), as_dense, bucket_bytes, is_int8
    )


def distribute(
    optimizer: Any,
    mixin: type,
    named_parameters: Any,
    group: Group | None,
    options: ReductionOptions,
    passes_per_step: int | None,
) -> Any:
    """Gives the optimizer a reducer and the mixin, and returns it."""
    check_wrappable(optimizer)
    if passes_per_step is not None:
        check_positive(passes_per_step, "backward_passes_per_step")
    names: dict[Any, str] = {}
    for name, parameter in named_pairs(named_parameters):
        names.setdefault(parameter, name)
    ranks = None if (group := check_group(group)) is None else group.ranks
    _made[ranks] += 1
    label = f"optimizer {_made[ranks]}"
    if ranks is not None:
        label += f" of group {hash(ranks) & 0xFFFFFFFF:x}"
    optimizer._reducer = GradientReducer(label, names, group, options)
    wrap(optimizer, mixin, optimizer._reducer.watches)
    optimizer.backward_passes_per_step = passes_per_step
    reducers[optimizer] = weakref.proxy(optimizer._reducer)
    return optimizer


def named_pairs(named_parameters: Iterable[Any] | None) -> list[tuple[str, Any]]:
    if isinstance(named_parameters, Mapping):
        named_parameters = named_parameters.items()
    pairs = []
    for entry in () if named_parameters is None else named_parameters:
        if not (isinstance(entry, tuple) and len(entry) == 2 and torch.is_tensor(entry[1])):
            raise ValueError(
                "named_parameters must hold (name, parameter) pairs, as model.named_parameters() "
                f"does, but holds a {type(entry).__name__}"
            )
        pairs.append((str(entry[0]), entry[1]))
    return pairs


def check_positive(value: Any, what: str) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")


def _check_compression(compression: Any) -> tuple[Any, Any]:
    if hasattr(compression, "compress") and hasattr(compression, "decompress"):
        return None, compression
    for name, dtype in _COMPRESSIONS.items():
        if compression in (name, dtype):
            return dtype, None
    raise ValueError(
        'compression must be None, "int8", "fp16", "bf16" or an object with compress and '
        f"decompress, not {compression!r}"
    )
