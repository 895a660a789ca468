"""Collectives that do arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kungfu.collective.layout import RankLayout
from kungfu.collective.operations._compression import Compression, check_compression, residual_of
from kungfu.collective.operations._request import (
    EngineRequest,
    Operation,
    elementwise_views,
    first_axis,
    target_for,
)
from kungfu.collective.operations._signature import Signature, hash_text
from kungfu.collective.strategies import Collective
from kungfu.native import OP_CODES, lib
from kungfu.native.formatting import brief
from kungfu.transport.arrays import DataType, View, fuse, read_array, resolve_dtype, unfuse


def _check_op(op: str, dtype: DataType | None) -> None:
    if not isinstance(op, str) or op not in OP_CODES:
        raise ValueError(f"op must be one of {', '.join(map(repr, OP_CODES))}, not {brief(op)}")
    if dtype is None:
        return
    if dtype.code is None:
        raise TypeError(
            f'op="{op}" is not defined for dtype {dtype.name}. Convert it to a bool, integer, '
            "float16, bfloat16, float32, float64, complex64 or complex128 array."
        )
    if op == "avg" and dtype.code < lib.KF_FLOAT16:
        raise TypeError(
            f'op="avg" is not defined for dtype {dtype.name}, whose average is not of that type. '
            'Convert it to a float array, or use op="sum" and divide.'
        )


def all_reduce(
    layout: RankLayout,
    x: Any,
    *,
    op: str = "sum",
    out: Any = None,
    compression: Compression = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives every rank the sum, avg, min, max or prod of everyone's `x`. `out=x` works in place."""
    source, target = elementwise_views(x, out)
    _check_op(op, source.dtype)
    signature = Signature("all_reduce", Collective.ALL_REDUCE, source.dtype, source.shape, op)
    residual = None
    if compression is not None:
        signature = signature._replace(compression=check_compression(compression, op, source.dtype))
        residual = residual_of(compression, layout, source.dtype, source.count)
    yield EngineRequest(signature, source, target, name, timeout, True, residual)
    return target.result()


def reduce(
    layout: RankLayout,
    x: Any,
    *,
    op: str = "sum",
    root: int = 0,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives `root` the reduction of everyone's `x`. Other ranks get None, and keep their `out`."""
    root = layout.check_root(root)
    source, target = elementwise_views(x, out) if layout.rank == root else (read_array(x), None)
    _check_op(op, source.dtype)
    signature = Signature("reduce", Collective.REDUCE, source.dtype, source.shape, op, root)
    yield EngineRequest(signature, source, target, name, timeout)
    return None if target is None else target.result()


def scan(
    layout: RankLayout,
    x: Any,
    *,
    op: str = "sum",
    exclusive: bool = False,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives rank r the reduction of the `x` of ranks 0 to r, or with `exclusive` 0 to r - 1.

    Rank 0 then gets the op's identity, and 0 for avg.
    """
    if not isinstance(exclusive, bool | np.bool_):
        raise TypeError(f"exclusive must be True or False, not {brief(exclusive)}")
    source, target = elementwise_views(x, out)
    _check_op(op, source.dtype)
    collective = Collective.EXCLUSIVE_SCAN if exclusive else Collective.SCAN
    detail = f"{source} with exclusive=True" if exclusive else ""
    signature = Signature("scan", collective, source.dtype, source.shape, op, detail=detail)
    gets_identity = exclusive and layout.rank == 0
    yield EngineRequest(signature, source, None if gets_identity else target, name, timeout)
    if gets_identity:
        target.copy_from(_identities(op, source.dtype, source.count).view(np.uint8))
    return target.result()


def _identities(op: str, dtype: DataType, count: int) -> NDArray[Any]:
    if dtype.code == lib.KF_BFLOAT16:  # NumPy lacks it. It is the upper half of a float32.
        bits = _identities(op, resolve_dtype("float32"), 1).view(np.uint32)[0]
        return np.full(count, bits >> 16, np.uint16)
    element = np.dtype(dtype.name)
    lowest: complex
    highest: complex
    if element.kind in "iu":
        lowest, highest = np.iinfo(element).min, np.iinfo(element).max
    elif element.kind == "b":
        lowest, highest = False, True
    else:
        highest = complex(np.inf, np.inf) if element.kind == "c" else np.inf
        lowest = -highest
    return np.full(count, {"prod": 1, "min": highest, "max": lowest}.get(op, 0), element)


def reduce_scatter(
    layout: RankLayout,
    x: Any,
    *,
    op: str = "sum",
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives each rank its part of the reduction, cut along the first axis as `np.array_split`."""
    source = read_array(x)
    _check_op(op, source.dtype)
    each, extra = divmod(first_axis("reduce_scatter", source), layout.size)
    rows = (each + 1,) * extra + (each,) * (layout.size - extra)
    row = source.shape[1:]
    target = target_for(source, out, (rows[layout.rank], *row))
    signature = Signature(
        "reduce_scatter", Collective.REDUCE_SCATTER, source.dtype, row, op, None, rows, str(source)
    )
    yield EngineRequest(signature, source, target, name, timeout)
    return target.result()


def grouped_all_reduce(
    layout: RankLayout,
    xs: Sequence[Any],
    *,
    op: str = "sum",
    out: Sequence[Any] | None = None,
    compression: Compression = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[list[Any]]:
    """All-reduces a list of arrays, fused into one message per dtype. `out=xs` works in place."""
    if not isinstance(xs, list | tuple) or not isinstance(out, list | tuple | None):
        raise TypeError("grouped_all_reduce takes a list of arrays, and for out= another or None")
    if out is not None and len(out) != len(xs):
        raise ValueError(f"out has {len(out)} arrays, but {len(xs)} are to be reduced")
    _check_op(op, None)
    method = check_compression(compression, op)
    outs = [None] * len(xs) if out is None else out
    pairs = [elementwise_views(x, into) for x, into in zip(xs, outs, strict=True)]
    by_dtype: dict[DataType, tuple[list[View], list[View]]] = {}
    for source, target in pairs:
        _check_op(op, source.dtype)
        check_compression(compression, op, source.dtype)
        sources, targets = by_dtype.setdefault(source.dtype, ([], []))
        sources.append(source)
        targets.append(target)
    fused = [fuse(*members) for members in by_dtype.values()]
    listing = ", ".join(str(source) for source, _ in pairs)
    # Errors cut a long listing short, so its fingerprint comes first.
    mark = f" with shapes #{hash_text(listing) & 0xFFFF:04x}" if len(listing) > 60 else ""
    detail = f"{len(pairs)} arrays{mark} ({listing})"
    signature = Signature("grouped_all_reduce", op=op, detail=detail, compression=method)

    if not fused:
        yield EngineRequest(signature, name=name, timeout=timeout)
    for dtype, view in zip(by_dtype, fused, strict=True):
        shape = (view.nbytes // dtype.itemsize,)
        part = signature._replace(collective=Collective.ALL_REDUCE, dtype=dtype, shape=shape)
        residual = residual_of(compression, layout, dtype, shape[0])
        yield EngineRequest(part, view, view, name, timeout, view is fused[-1], residual)
    for (_, targets), view in zip(by_dtype.values(), fused, strict=True):
        unfuse(view, targets)
    return [target.result() for _, target in pairs]
