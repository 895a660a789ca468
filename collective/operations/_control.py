"""Barrier, consensus and the collectives on Python objects. Only the last ever unpickle."""

import io
import pickle
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kungfu.collective.arrays import View, read_array, update_array
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations._request import EngineRequest, Operation, share_numbers
from kungfu.collective.operations._signature import Signature
from kungfu.collective.strategies import Collective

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


def _pickled(obj: Any) -> View:
    # Writable, because the root of a broadcast is its own target.
    buffer = io.BytesIO()
    pickle.dump(obj, buffer, pickle.HIGHEST_PROTOCOL)
    return update_array(np.frombuffer(buffer.getbuffer(), np.uint8))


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
    source = _pickled(obj) if layout.rank == root else None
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
    call, source = "all_gather_object", _pickled(obj)
    table = yield from share_numbers(layout, call, [source.nbytes], _AN_OBJECT, name, timeout)
    lengths = tuple(table[:, 0].tolist())
    target = _room_for(sum(lengths))
    signature = Signature(
        call, Collective.ALL_GATHER, source.dtype, rows=lengths, detail=_AN_OBJECT
    )
    yield EngineRequest(signature, source, target)
    data = target.bytes().data
    return [pickle.loads(data[start:end]) for start, end in pairwise([0, *accumulate(lengths)])]
