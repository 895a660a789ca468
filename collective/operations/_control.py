"""Barrier, consensus and the collectives on Python objects. Only the last ever unpickle."""

import io
import pickle
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kungfu.collective.layout import RankLayout
from kungfu.collective.operations._request import EngineRequest, Operation, share_numbers
from kungfu.collective.operations._signature import Signature
from kungfu.collective.strategies import Collective
from kungfu.transport.arrays import View, read_array, update_array

_AN_OBJECT = "an object"


def barrier(
    layout: RankLayout, *, name: str | None = None, timeout: float | None = None
) -> Operation[None]:
    """Returns once every rank has called it."""
    yield EngineRequest(Signature("barrier"), name=name, timeout=timeout)


def consensus(
    layout: RankLayout, data: Any, *, name: str | None = None, timeout: float | None = None
) -> Operation[bool]:
    """Whether every rank passed the same text, bytes or array: same dtype, shape and bits."""
    view = read_array(data.encode(errors="surrogatepass") if isinstance(data, str) else data)
    hasher = blake2b(str(view).encode(), digest_size=32)
    hasher.update(view.host_bytes().data)
    digest = np.frombuffer(hasher.digest(), np.uint8)
    # The largest complement is the complement of the smallest, so one maximum finds both.
    extremes = np.stack([digest, ~digest])
    both = update_array(extremes)
    signature = Signature("consensus", Collective.ALL_REDUCE, both.dtype, both.shape, "max")
    yield EngineRequest(signature, both, both, name, timeout)
    return bool((extremes[0] == ~extremes[1]).all())


def _pickled(objs: Iterable[Any]) -> tuple[View, list[int]]:
    """The objects' pickles, end to end, and their lengths."""
    buffer, lengths = io.BytesIO(), []
    for obj in objs:
        start = buffer.tell()
        pickle.dump(obj, buffer, pickle.HIGHEST_PROTOCOL)
        lengths.append(buffer.tell() - start)
    # Writable, because the root of a broadcast is its own target.
    return update_array(np.frombuffer(buffer.getbuffer(), np.uint8)), lengths


def _room_for(nbytes: int) -> View:
    return update_array(np.empty(nbytes, np.uint8))


def broadcast_object(
    layout: RankLayout,
    obj: Any = None,
    *,
    root: int = 0,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives every rank a copy of the root's picklable `obj`. The root gets `obj` itself."""
    call, root = "broadcast_object", layout.check_root(root)
    source = _pickled([obj])[0] if layout.rank == root else None
    length = np.array(0 if source is None else source.nbytes, np.int64)
    view = update_array(length)
    signature = Signature(call, Collective.BROADCAST, view.dtype, (), None, root, None, _AN_OBJECT)
    yield EngineRequest(signature, view, view, name, timeout, is_last=False)
    data = source or _room_for(int(length))
    yield EngineRequest(signature._replace(dtype=data.dtype, shape=data.shape), source, data)
    return obj if layout.rank == root else pickle.loads(data.bytes().data)


def all_gather_object(
    layout: RankLayout, obj: Any, *, name: str | None = None, timeout: float | None = None
) -> Operation[list[Any]]:
    """Gives every rank a list with a copy of each rank's picklable `obj`."""
    return _gather_objects(layout, obj, None, name, timeout)


def gather_object(
    layout: RankLayout,
    obj: Any,
    *,
    root: int = 0,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[list[Any] | None]:
    """As `all_gather_object`, but ranks other than `root` get None."""
    return _gather_objects(layout, obj, layout.check_root(root), name, timeout)


def _gather_objects(
    layout: RankLayout, obj: Any, root: int | None, name: str | None, timeout: float | None
) -> Operation[Any]:
    collective = Collective.ALL_GATHER if root is None else Collective.GATHER
    call, (source, _) = f"{collective}_object", _pickled([obj])
    table = yield from share_numbers(layout, call, [source.nbytes], _AN_OBJECT, name, timeout)
    lengths = tuple(table[:, 0].tolist())
    target = _room_for(sum(lengths)) if root in (None, layout.rank) else None
    signature = Signature(call, collective, source.dtype, (), None, root, lengths, _AN_OBJECT)
    yield EngineRequest(signature, source, target)
    if target is None:
        return None
    data = target.bytes().data
    return [pickle.loads(data[start:end]) for start, end in pairwise([0, *accumulate(lengths)])]


def scatter_object(
    layout: RankLayout,
    objs: Sequence[Any] | None = None,
    *,
    root: int = 0,
    name: str | None = None,
    timeout: float | None = None,
) -> Operation[Any]:
    """Gives rank r a copy of the root's picklable `objs[r]`. Only the root's `objs` is read."""
    call, root = "scatter_object", layout.check_root(root)
    source, lengths = None, np.zeros(layout.size, np.int64)
    if layout.rank == root:
        needs = f"{call} needs a list at the root, with one object for each of {layout.size} ranks"
        if not isinstance(objs, Sequence) or isinstance(objs, str | bytes):
            raise TypeError(f"{needs}, but got {type(objs).__name__}")
        if len(objs) != layout.size:
            raise ValueError(f"{needs}, but got {len(objs)}")
        source, lengths[:] = _pickled(objs)
    view = update_array(lengths)
    signature = Signature(
        call, Collective.BROADCAST, view.dtype, view.shape, root=root, detail="objects"
    )
    yield EngineRequest(signature, view, view, name, timeout, is_last=False)
    rows = tuple(lengths.tolist())
    target = _room_for(rows[layout.rank])
    signature = Signature(call, Collective.SCATTER, target.dtype, (), None, root, rows, "objects")
    yield EngineRequest(signature, source, target)
    return pickle.loads(target.bytes().data)
