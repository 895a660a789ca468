"""Collectives that move arrays of any fixed-size dtype, bit for bit."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgpack
import numpy as np

from kungfu.collective.layout import RankLayout
from kungfu.collective.operations._request import (
    EngineRequest,
    Operation,
    elementwise_views,
    first_axis,
    share_numbers,
    target_for,
    view_early,
)
from kungfu.collective.operations._signature import Signature
from kungfu.collective.strategies import Collective
from kungfu.native import KungFuError
from kungfu.native.formatting import brief
from kungfu.transport.arrays import (
    DataType,
    View,
    new_host_array,
    read_array,
    resolve_dtype,
    update_array,
    write_array,
)

_HEADER_BYTES = 2048


def broadcast(
    layout: RankLayout,
    x: Any,
    *,
    root: int = 0,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives every rank the root's `x`. Others pass an `x` of the same dtype and shape."""
    root = layout.check_root(root)
    source, target = elementwise_views(x, out)
    signature = Signature("broadcast", Collective.BROADCAST, source.dtype, source.shape, None, root)
    yield EngineRequest(signature, source if layout.rank == root else None, target, name, timeout)
    return target.result()


def all_gather(
    layout: RankLayout,
    x: Any,
    *,
    concat: bool = False,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Stacks everyone's `x`. With `concat`, joins them along a first axis that may differ."""
    return _gather(layout, x, None, concat, out, name, timeout)


def gather(
    layout: RankLayout,
    x: Any,
    *,
    root: int = 0,
    concat: bool = False,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """As `all_gather`, but ranks other than `root` get None."""
    return _gather(layout, x, layout.check_root(root), concat, out, name, timeout)


def _rows_of(view: View) -> str:
    return f"{view.dtype.name}[{', '.join(['any', *map(str, view.shape[1:])])}]"


def _gather(
    layout: RankLayout,
    x: Any,
    root: int | None,
    concat: bool,
    out: Any,
    name: str | None,
    timeout: float | None,
) -> Operation[Any]:
    collective = Collective.ALL_GATHER if root is None else Collective.GATHER
    source, call = read_array(x), collective.value
    signature = Signature(call, collective, source.dtype, source.shape, None, root)
    shape = (layout.size, *source.shape)
    has_result = root in (None, layout.rank)
    if concat:
        out = view_early(out) if has_result else None
        count = first_axis(f"{call} with concat=True", source)
        table = yield from share_numbers(layout, call, [count], _rows_of(source), name, timeout)
        rows, row = tuple(table[:, 0].tolist()), source.shape[1:]
        signature = signature._replace(shape=row, rows=rows, detail=_rows_of(source))
        shape = (sum(rows), *row)
    target = target_for(source, out, shape) if has_result else None
    yield EngineRequest(signature, source, target, name, timeout)
    return None if target is None else target.result()


def scatter(
    layout: RankLayout,
    x: Any,
    *,
    root: int = 0,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives rank r the root's `x[r]`. Other ranks pass None, or an `x` of the same shape."""
    root = layout.check_root(root)
    source = None if x is None and layout.rank != root else read_array(x)
    out, header = view_early(out), np.zeros(_HEADER_BYTES, np.uint8)
    if layout.rank == root and source is not None:
        if first_axis("scatter", source) != layout.size:
            raise ValueError(
                f"scatter needs one entry for each of {layout.size} ranks along the first axis, "
                f"but got {source}. For uneven parts, use all_to_all."
            )
        packed = msgpack.packb([source.dtype.name, source.shape, source.is_tensor])
        if len(packed) > _HEADER_BYTES:
            raise ValueError("this dtype has too many fields to scatter. Pass x.view('u1').")
        header[: len(packed)] = np.frombuffer(packed, np.uint8)
    view = update_array(header)
    signature = Signature(
        "scatter", Collective.BROADCAST, view.dtype, view.shape, None, root, detail="an array"
    )
    yield EngineRequest(signature, view, view, name, timeout, is_last=False)
    if source is not None:
        shape, target = source.shape, target_for(source, out, source.shape[1:])
    else:
        dtype, shape, is_tensor = parse_scatter_header(header, layout.size)
        if out is None:
            target = new_host_array(dtype, shape[1:], prefer_tensor=is_tensor)
        else:
            target = write_array(out, dtype, shape[1:])
    signature = Signature("scatter", Collective.SCATTER, target.dtype, shape, None, root)
    yield EngineRequest(signature, source if layout.rank == root else None, target)
    return target.result()


def parse_scatter_header(header: Any, size: int) -> tuple[DataType, tuple[int, ...], bool]:
    unpacker = msgpack.Unpacker(use_list=False)
    unpacker.feed(header)
    fields = None
    with suppress(ValueError, TypeError, msgpack.UnpackException):
        fields = unpacker.unpack()
    match fields:
        case (str(name), tuple(shape), bool(is_tensor)) if shape[:1] == (size,):
            if all(type(length) is int and length >= 0 for length in shape):
                return resolve_dtype(name), shape, is_tensor
    raise KungFuError("scatter failed: the root's description of its array is garbled")


def all_to_all(
    layout: RankLayout,
    x: Any,
    *,
    splits: Iterable[int] | None = None,
    out: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Sends rank r the next `splits[r]` rows of `x`, or an equal share. Joins what arrives."""
    source = read_array(x)
    count = first_axis("all_to_all", source)
    signature = Signature("all_to_all", Collective.ALL_TO_ALL, source.dtype, source.shape)
    if splits is None:
        if count % layout.size:
            raise ValueError(
                f"all_to_all cannot share {count} rows equally among {layout.size} ranks. "
                "Pass splits=, the number of rows for each rank."
            )
        target = target_for(source, out, source.shape)
    else:
        detail = f"{_rows_of(source)} with splits"
        sent, out = _check_splits(splits, count, layout.size), view_early(out)
        table = yield from share_numbers(layout, "all_to_all", sent, detail, name, timeout)
        rows, row = tuple(table.ravel().tolist()), source.shape[1:]
        signature = signature._replace(shape=row, rows=rows, detail=detail)
        shape = (sum(rows[layout.rank :: layout.size]), *row)
        target = target_for(source, out, shape)
    yield EngineRequest(signature, source, target, name, timeout)
    return target.result()


def _check_splits(splits: Iterable[int], count: int, size: int) -> list[int]:
    try:
        sent = [operator.index(split) for split in islice(splits, size + 1)]
    except TypeError:
        raise TypeError(f"splits must be a list of integers, not {brief(splits)}") from None
    if len(sent) != size or min(sent) < 0 or sum(sent) != count:
        raise ValueError(
            f"splits must give a number of rows for each of {size} ranks, {count} in all, "
            f"but is {brief(sent)}"
        )
    return sent
