"""Horovod's reduction ops, with its numbers."""

import warnings

Average, Sum, Adasum, Min, Max, Product = range(6)
_NAMES = {Average: "avg", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "prod"}


def op_name(op: int | None, average: bool | None = None) -> str:
    if average is not None:
        if op is not None:
            raise ValueError("pass either op or average, not both")
        warnings.warn("average= is deprecated. Pass op=.", DeprecationWarning, stacklevel=3)
        return "avg" if average else "sum"
    if op is None:
        return "avg"
    if not isinstance(op, int) or op not in _NAMES:
        raise ValueError(f"op must be hvd.Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    return _NAMES[op]
