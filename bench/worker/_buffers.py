"""One rank's buffers for a sample, and the answer that they must hold after it.

Rank r's input repeats a table of random whole numbers, seeded by r. They are at least 1, so a lost
or doubled contribution changes every element, and so small that any order of summation is exact.
For a product they are mostly 1, and 2 or 3 on as many ranks as keep it exact.
The table's length is a prime, which no segment or block lines up with, and every sample starts at
another place in it, so a stale result is wrong too. Any rank can work out any answer by itself.
"""

import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kungfu.bench.workload import BLOCKWISE, DTYPES, ELEMENTWISE, Case, Shape

Array = NDArray[Any]
Allocate = Callable[[int, np.dtype[Any]], Array]

_PERIOD = 4093
_SHIFT_PER_SAMPLE = 1597
# Keeps the comparison's temporary array small.
_PERIODS_COMPARED_AT_ONCE = 32
_INT8_BLOCK = 256
_BLOCKS_COMPARED_AT_ONCE = 256
_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
}


class WrongResultError(Exception):
    pass


class _Piece(NamedTuple):
    """`length` elements of the result, from `start`, equal an input from `source_start` on."""

    start: int
    length: int
    source: int | None  # a rank, or None for the reduction of all
    source_start: int


class Buffers:
    """`inputs` and `outputs` hold an array for each call. They are the same arrays in place.

    The inputs lie side by side in `pool`.
    """

    def __init__(self, case: Case, rank: int, size: int, allocate: Allocate) -> None:
        self._case, self._rank, self._size = case, rank, size
        self._shift = 0
        input_shapes = output_shapes = case.shapes()
        if case.collective in BLOCKWISE:
            block = case.elements // size
            one, joined, stacked = (block,), (size * block,), (size, block)
            shapes: dict[str, tuple[Shape, Shape]] = {
                "all_gather": (one, stacked),
                "reduce_scatter": (joined, one),
                "all_to_all": (joined, joined),
                "gather": (one, stacked if rank == 0 else (0,)),
                "scatter": (stacked if rank == 0 else (0,), one),
            }
            input_shapes, output_shapes = ([s] * case.repeats for s in shapes[case.collective])
        dtype = numpy_type(case.dtype)
        self._input, self.inputs = _allocate_together(input_shapes, dtype, allocate)
        self._output, self.outputs = self._input, self.inputs
        if case.collective not in ELEMENTWISE:
            self._output, self.outputs = _allocate_together(output_shapes, dtype, allocate)
            self._output[:] = 0
        self.pool = self._input
        self._pieces = list(self._describe_answer())
        for source in {rank, *(piece.source for piece in self._pieces)}:
            _table(case.dtype, size, source, case.op)

    def refill(self) -> None:
        self._shift += _SHIFT_PER_SAMPLE
        period = self._period(self._rank, 0)
        rows, rest = _in_periods(self._input)
        rows[:] = period
        rest[:] = period[: len(rest)]

    def check(self, compressing_hosts: Sequence[int] = ()) -> None:
        """After an all-reduce in int8, it takes each host's number of ranks."""
        if compressing_hosts:
            return self._check_rounded(tuple(compressing_hosts))
        for piece in self._pieces:
            period = self._period(piece.source, piece.source_start)
            result = self._output[piece.start : piece.start + piece.length]
            rows, rest = _in_periods(result)
            step = _PERIODS_COMPARED_AT_ONCE
            if not (rest == period[: len(rest)]).all() or not all(
                (rows[row : row + step] == period).all() for row in range(0, len(rows), step)
            ):
                index = int(np.argmax(result != np.resize(period, len(result))))
                raise WrongResultError(
                    f"{self._locate(piece.start + index)} is {result[index]}, "
                    f"but should be {period[index % _PERIOD]}"
                )

    def _check_rounded(self, hosts: tuple[int, ...]) -> None:
        dtype, step = self._case.dtype, _BLOCKS_COMPARED_AT_ONCE * _INT8_BLOCK
        sums = _table(dtype, self._size, None).astype(np.float64)
        ends = itertools.accumulate((math.prod(x.shape) for x in self.outputs), initial=0)
        for first, end in itertools.pairwise(ends):
            short = end - (end - first) % _INT8_BLOCK  # where a last, short block begins
            for start, stop in itertools.pairwise([*range(first, short, step), short, end]):
                if not (width := min(stop - start, _INT8_BLOCK)):
                    continue
                places = (np.arange(start, stop, width) + self._shift) % _PERIOD
                exact = sliding_window_view(sums, width)[places]
                result = self._output[start:stop].reshape(exact.shape)
                # The second term is the dtype's own rounding.
                bound = _int8_bounds(dtype, hosts, width)[places, None] + exact / DTYPES[dtype][1]
                if not (is_near := np.abs(result - exact) <= bound).all():
                    index = int(np.argmin(is_near))
                    raise WrongResultError(
                        f"{self._locate(start + index)} is {result.flat[index]}, but should be "
                        f"within {bound.flat[index]:g} of {exact.flat[index]}"
                    )

    def _period(self, source: int | None, start: int) -> Array:
        first = (start + self._shift) % _PERIOD
        return _table(self._case.dtype, self._size, source, self._case.op)[first : first + _PERIOD]

    def _describe_answer(self) -> Iterator[_Piece]:
        collective, rank, size = self._case.collective, self._rank, self._size
        whole, block = self._output.size, self._case.elements // size
        match collective, rank:
            case ("all_reduce", _) | ("reduce", 0):
                yield _Piece(0, whole, None, 0)
            case ("broadcast", _) | ("p2p_latency" | "p2p_bandwidth" | "p2p_rate", 1):
                yield _Piece(0, whole, 0, 0)
            case "p2p_latency", 0:
                yield _Piece(0, whole, 1, 0)
            case "reduce_scatter" | "scatter", _:
                source = 0 if collective == "scatter" else None
                for call in range(self._case.repeats):
                    yield _Piece(call * block, block, source, (call * size + rank) * block)
            case ("all_gather" | "all_to_all", _) | ("gather", 0):
                for call, source in itertools.product(range(self._case.repeats), range(size)):
                    taken = call * size + rank if collective == "all_to_all" else call
                    yield _Piece((call * size + source) * block, block, source, taken * block)

    def _locate(self, index: int) -> str:
        call = 0
        while index >= (count := math.prod(self.outputs[call].shape)):
            index -= count
            call += 1
        return f"element {index} of call {call}"


@lru_cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name
    return np.dtype(name)


@lru_cache(maxsize=4096)
def _table(dtype: str, size: int, source: int | None, op: str = "sum") -> Array:
    """The pattern of one rank's input, or of the result. Doubled, to slice from any start."""
    if source is None:
        values = reduce(_COMBINE[op], (_values(dtype, size, rank, op) for rank in range(size)))
        values = values / size if op == "avg" else values
    else:
        values = _values(dtype, size, source, op)
    return np.tile(values, 2).astype(numpy_type(dtype))


def _values(dtype: str, size: int, rank: int, op: str) -> Array:
    limit, random = DTYPES[dtype][1], np.random.default_rng(rank)
    if op != "prod":
        return random.integers(1, limit // size, _PERIOD, endpoint=True)
    has_factor = (np.arange(_PERIOD) + rank) % size < int(math.log(limit, 3))
    return np.where(has_factor, random.integers(2, 3, _PERIOD, endpoint=True), 1)


@lru_cache(maxsize=_INT8_BLOCK)
def _int8_bounds(dtype: str, hosts: tuple[int, ...], width: int) -> Array:
    """The documented error of a block of `width`, by where in the table it starts."""
    size = sum(hosts)
    tables = [_table(dtype, size, rank).astype(np.float64) for rank in range(size)]
    sums = [*np.add.reduceat(tables, [0, *itertools.accumulate(hosts[:-1])]), np.sum(tables, 0)]
    largest = [sliding_window_view(each, width)[:_PERIOD].max(1) for each in sums]
    bounds: Array = np.sum(largest, 0) / 250
    return bounds


def _in_periods(array: Array) -> tuple[Array, Array]:
    whole = len(array) - len(array) % _PERIOD
    return array[:whole].reshape(-1, _PERIOD), array[whole:]


def _allocate_together(
    shapes: list[Shape], dtype: np.dtype[Any], allocate: Allocate
) -> tuple[Array, list[Array]]:
    starts = [0, *itertools.accumulate(map(math.prod, shapes))]
    pool = allocate(starts[-1], dtype)
    return pool, [pool[starts[i] : starts[i + 1]].reshape(s) for i, s in enumerate(shapes)]
