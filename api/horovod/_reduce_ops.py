"""Horovod's reduction ops, with its numbers, and its other options of a reduction."""

import sys
import warnings

from kungfu import KungFuError

Average, Sum, Adasum, Min, Max, Product = range(6)
_NAMES = {Average: "avg", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "prod"}


def op_name(op: int | None, average: bool | None = None) -> str:
    if average is not None:
        if op is not None:
            raise ValueError("pass either op or average, not both")
        _warn_deprecated("average= is deprecated. Pass op=.")
        return "avg" if average else "sum"
    if op is None:
        return "avg"
    if not isinstance(op, int) or op not in _NAMES:
        raise ValueError(f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    return _NAMES[op]


def scatter_op_name(op: int) -> str:
    if (name := op_name(op)) not in ("avg", "sum"):
        raise KungFuError("reducescatter takes op=hvd.Average or hvd.Sum")  # Horovod's class.
    return name


def check_groups(groups: object, num_groups: int) -> None:
    """Refuses what Horovod does, though neither option has an effect."""
    if num_groups:
        _warn_deprecated("num_groups is deprecated. Pass groups.")
        groups = num_groups if groups is None else groups
    if not (groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups > 0)):
        raise ValueError(f"groups must be a positive integer or lists of tensors, not {groups!r}")


def _warn_deprecated(message: str) -> None:
    # It is shown only if it names the script's line, however deep the call's form is.
    depth = 1
    while sys._getframe(depth - 1).f_globals.get("__name__", "").startswith("kungfu.horovod"):
        depth += 1
    warnings.warn(message, DeprecationWarning, stacklevel=depth)
