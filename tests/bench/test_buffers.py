"""The harness's answers against collectives done by NumPy, and the faults that it must notice."""

import math
from contextlib import nullcontext

import numpy as np
import pytest

from kungfu.bench.modes import find_crossover
from kungfu.bench.timing import Timings, rotated, sample_seconds
from kungfu.bench.units import parse_rate, parse_sizes
from kungfu.bench.worker import Buffers, WrongResultError
from kungfu.bench.workload import COLLECTIVES, DTYPES, OPS, Case, resnet50


def results_by_rank(collective, inputs):
    size = len(inputs)
    nothing = [None] * (size - 1)
    match collective:
        case "all_reduce":
            return [sum(inputs)] * size
        case "reduce":
            return [sum(inputs), *nothing]
        case "broadcast":
            return [inputs[0]] * size
        case "all_gather":
            return [np.stack(inputs)] * size
        case "gather":
            return [np.stack(inputs), *nothing]
        case "scatter":
            return list(inputs[0])
        case "reduce_scatter":
            return np.split(sum(inputs), size)
        case "all_to_all":
            return [np.concatenate([np.split(x, size)[r] for x in inputs]) for r in range(size)]


def run_sample(collective, ranks):
    for buffers in ranks:
        buffers.refill()
    for call in range(len(ranks[0].inputs)):
        results = results_by_rank(collective, [buffers.inputs[call].copy() for buffers in ranks])
        for buffers, result in zip(ranks, results, strict=True):
            if result is not None:
                buffers.outputs[call][...] = result


def make_ranks(collective, nbytes, size, dtype="float32"):
    case = Case.of_size(collective, dtype, nbytes, size)
    return [Buffers(case, rank, size, np.empty) for rank in range(size)]


@pytest.mark.parametrize("nbytes", [4, 20_000, 2_000_000])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_right_results_pass_and_any_one_wrong_element_fails(collective, nbytes):
    ranks = make_ranks(collective, nbytes, 3)
    run_sample(collective, ranks)
    for buffers in ranks:
        buffers.check()
    call = len(ranks[0].outputs) - 1
    flat = ranks[0].outputs[call].reshape(-1)
    for index in (0, flat.size // 2, flat.size - 1):
        right = flat[index]
        for wrong in (right - 1, np.nan):
            flat[index] = wrong
            with pytest.raises(WrongResultError, match=f"element {index} of call {call} is"):
                ranks[0].check()
        flat[index] = right


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.filterwarnings("ignore:overflow")
def test_each_op_is_told_from_the_others_and_from_a_lost_rank(op, dtype):
    case = Case.of_size("all_reduce", dtype, 1 << 17, 7)._replace(op=op)
    ranks = [Buffers(case, rank, 7, np.empty) for rank in range(7)]
    for buffers in ranks:
        buffers.refill()
    xs = np.array([buffers.inputs[0] for buffers in ranks], float)
    for name in OPS:
        combine = getattr(np, "mean" if name == "avg" else name)
        for used in xs, xs[1:]:
            ranks[0].outputs[0][:] = combine(used, axis=0)
            with nullcontext() if name == op and used is xs else pytest.raises(WrongResultError):
                ranks[0].check()


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_the_previous_samples_result_is_wrong(collective):
    ranks = make_ranks(collective, 4, 2)
    run_sample(collective, ranks)
    receiver = ranks[collective == "broadcast"]
    stale = [out.copy() for out in receiver.outputs]
    run_sample(collective, ranks)
    for out, earlier in zip(receiver.outputs, stale, strict=True):
        out[...] = earlier
    with pytest.raises(WrongResultError):
        receiver.check()


@pytest.mark.parametrize("nbytes", [1000, 300_004])
def test_int8_may_err_by_the_documented_bound_and_no_more(nbytes):
    ranks = make_ranks("all_reduce", nbytes, 3)
    for buffers in ranks:
        buffers.refill()
    calls = range(len(ranks[0].inputs))
    for call in calls:
        a, b, c = (buffers.inputs[call].astype(float) for buffers in ranks)
        starts, exact = np.arange(0, a.size, 256), a + b + c
        largest = sum(np.maximum.reduceat(x, starts) for x in (a + b, c, exact))
        bound = np.repeat(largest / 250, 256)[: a.size]
        ranks[0].outputs[call][:] = exact + 0.9999 * bound
    ranks[0].check([2, 1])
    for index in (0, a.size - 1):
        for wrong in (exact[index] - 1.0001 * bound[index], np.nan):
            ranks[0].outputs[-1][index] = wrong
            with pytest.raises(WrongResultError, match=f"element {index} of call {calls[-1]} is"):
                ranks[0].check([2, 1])
        ranks[0].outputs[-1][index] = exact[index]


def test_swapped_segments_are_wrong():
    ranks = make_ranks("all_reduce", 1 << 20, 2)
    for length in (2**power for power in range(18)):
        run_sample("all_reduce", ranks)
        pair = ranks[0].outputs[0][: 2 * length]
        pair[:] = np.roll(pair, length)
        with pytest.raises(WrongResultError):
            ranks[0].check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_are_exact_in_any_order_and_every_rank_counts(dtype):
    ranks = make_ranks("all_reduce", 1 << 17, 63, dtype)
    for buffers in ranks:
        buffers.refill()
    inputs = [buffers.inputs[0] for buffers in ranks]
    assert inputs[0].nbytes == 1 << 17
    assert min(x.min() for x in inputs) >= 1
    exact = sum(x.astype(np.int64) for x in inputs)
    for order in (inputs, inputs[::-1]):
        total = sum(order[1:], order[0])
        assert total.dtype.name == dtype
        assert (total.astype(np.int64) == exact).all()
    inputs[0][:] = total
    ranks[0].check()


def test_resnet50_has_the_published_parameters():
    shapes = resnet50()
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)
    assert (shapes[0], shapes[-2]) == ((64, 3, 7, 7), (1000, 2048))


def test_a_root_that_runs_ahead_gains_nothing():
    # The root is done before the receiver starts, which then finds the data waiting.
    replies = [{"starts": [0], "ends": [2000]}, {"starts": [9000], "ends": [12_800]}]
    broadcast = Case.of_size("broadcast", "float32", 4, 2)
    assert len(broadcast.shapes()) == 1
    assert sample_seconds(broadcast, replies, True) == [pytest.approx(12.8e-6)]
    assert sample_seconds(broadcast, replies, False) == [pytest.approx(3.8e-6)]
    all_reduce = Case.of_size("all_reduce", "float32", 4, 2)
    assert len(all_reduce.shapes()) == 32
    assert sample_seconds(all_reduce, replies, True) == [pytest.approx(3.8e-6 / 32)]


def test_rounds_count_equally_and_take_turns_to_start():
    timings = Timings([list(range(1, 199)), [500], [1000]])
    row = timings.columns()
    assert (row["seconds"], row["p99_seconds"], row["samples"]) == (500, 198, 200)
    assert ["".join(rotated("abc", number)) for number in range(4)] == ["abc", "bca", "cab", "abc"]


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([0.5, 0.8, 1.3, 2.0], 2896),
        ([0.5, 1.1, 0.6, 2.0], 5793),
        ([1.5, 0.9, 1.3, 2.0], 724),
        ([0.5, 0.8, 0.9, 0.9], 11585),
    ],
)
def test_a_threshold_lies_between_sizes_and_ignores_one_noisy_size(ratios, expected):
    assert find_crossover([1024, 2048, 4096, 8192], ratios) == expected


def test_units():
    assert parse_sizes("4, 4b,64 KiB,1.5k,1M..5MB") == [4, 65536, 1536, 2**20, 2**21, 2**22]
    assert [parse_rate(text) for text in ("1gbit", "100Mbit/s", "2GB/s")] == [125e6, 12.5e6, 2e9]
