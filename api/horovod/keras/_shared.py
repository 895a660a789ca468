"""What Horovod's TensorFlow and Keras interfaces have in common. It needs no TensorFlow."""

from collections.abc import Callable, Iterable
from typing import Any

from kungfu import Group
from kungfu._core import resolve_group
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of, rank_within
from kungfu.horovod._reduce_ops import op_name
from kungfu.tensorflow._model_state import _broadcast
from kungfu.tensorflow._models import innermost
from kungfu.tensorflow._updates._gradients import GradientReduction
from kungfu.tensorflow._updates._optimizer import check_plain, distribute
from kungfu.tensorflow._updates._synchronous import SynchronousRule


def group_getter(process_set: ProcessSet) -> Callable[[], Group]:
    """A function for the set's group. Compiled code calls it each time: a resize replaces it."""
    group_of(process_set)
    return lambda: resolve_group(group_of(process_set))


def reduction_name(op: int | None, average: bool | None = None) -> str:
    name = op_name(op, average)
    if name == "adasum":
        raise NotImplementedError("hvd.Adasum is supported only for PyTorch. Use hvd.Average.")
    return name


def gradient_reduction(
    op: int, process_set: ProcessSet, compression: Any, predivide: float, sparse_as_dense: bool
) -> GradientReduction:
    name = reduction_name(op)
    if name not in ("avg", "sum"):
        raise ValueError("gradients take op=hvd.Average or hvd.Sum")
    if predivide != 1 and (name != "avg" or not predivide > 0):
        raise ValueError("gradient_predivide_factor must be positive, and needs op=hvd.Average")
    return GradientReduction(
        name, group_getter(process_set), compression, predivide, sparse_as_dense
    )


def distributed_optimizer(
    optimizer: Any, reduction: GradientReduction, passes: int, average_passes: bool
) -> Any:
    check_plain(optimizer)
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    inner = innermost(optimizer)
    if passes > 1 and inner.gradient_accumulation_steps != passes:
        if inner.built or inner.gradient_accumulation_steps:
            raise ValueError(
                "backward_passes_per_step needs an optimizer that is not yet built, "
                "and has no gradient_accumulation_steps of its own"
            )
        inner.gradient_accumulation_steps = passes
    # Keras takes the mean of the passes.
    return distribute(optimizer, SynchronousRule(reduction, 1 if average_passes else passes))


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Overwrites the variables with those of `root_rank`."""
    root = rank_within(process_set, root_rank, "root_rank")
    _broadcast.broadcast_variables(variables, root, group_getter(process_set))


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    root = rank_within(process_set, root_rank, "root_rank")
    return group_getter(process_set)().broadcast_object(obj, root=root, name=name or None)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return group_getter(process_set)().all_gather_object(obj, name=name or None)
