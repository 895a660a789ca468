"""Horovod's reduction ops, with its numbers."""

import sys
import warnings

Average, Sum, Adasum, Min, Max, Product = range(6)
_NAMES = {Average: "avg", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "prod"}


def op_name(op: int | None, average: bool | None = None) -> str:
    if average is not None:
        if op is not None:
            raise ValueError("pass either op or average, not both")
        # It is shown only if it names the script's line, however deep the call's form is.
        depth = 1
        while sys._getframe(depth - 1).f_globals.get("__name__", "").startswith("kungfu.horovod"):
            depth += 1
        warnings.warn("average= is deprecated. Pass op=.", DeprecationWarning, stacklevel=depth)
        return "avg" if average else "sum"
    if op is None:
        return "avg"
    if not isinstance(op, int) or op not in _NAMES:
        raise ValueError(f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    return _NAMES[op]
