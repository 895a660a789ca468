"""kf_reduce against NumPy, bit for bit, with every instruction set that this processor has."""

import ctypes
import functools
import itertools
import os
import platform
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from kungfu import native
from kungfu.native import OP_CODES, TYPE_CODES, ffi, lib
from support import ROOT, require_program
from support.reference import hard_to_round, rounded_to_int8

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
UFUNCS = {"sum": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}
# Around one vector and one unrolled step of every path and element size.
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 255, 256, 257, 1000]


@pytest.fixture(params=native.available_instructions())
def instructions(request):
    before = native.selected_instructions()
    native.select_instructions(request.param)
    assert native.selected_instructions() == request.param
    with np.errstate(all="ignore"):
        yield
    native.select_instructions(before)


def reduce(target, operands, op="sum", divisor=1):
    def pointer(array):
        return ffi.cast("void *", array.ctypes.data)

    listed = ffi.new("kf_operand[]", [(pointer(x), TYPE_CODES[x.dtype.name]) for x in operands])
    code = TYPE_CODES[target.dtype.name]
    lib.kf_reduce(pointer(target), code, listed, len(operands), target.size, OP_CODES[op], divisor)
    return target


def is_inexact(dtype):
    return dtype.kind in "fc" or dtype in HALVES


def parts(array):
    return array.view(array.real.dtype)


def multiply_complex(a, b):
    """np.multiply fuses multiplications and additions on some processors only."""
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product


def expected(dtype, operands, op="sum", divisor=1):
    if len(operands) == 1 and operands[0].dtype == dtype and divisor == 1:
        return operands[0].copy()
    if dtype.kind == "b":
        operands = [x.view(np.uint8) != 0 for x in operands]
    combine = multiply_complex if (dtype.kind, op) == ("c", "prod") else UFUNCS[op]
    wide = [x.astype(np.float32 if x.dtype in HALVES else x.dtype) for x in operands]
    result = functools.reduce(combine, wide)
    if is_inexact(dtype):
        parts(result)[:] /= divisor
        parts(result)[np.isnan(parts(result))] = np.nan
    return result.astype(dtype)


def assert_same_bits(actual, wanted):
    np.testing.assert_array_equal(actual.view(np.uint8), wanted.view(np.uint8))


def sample(random, dtype, length):
    """Any bits at all, mixed with ordinary numbers, ties and the special values."""
    values = random.integers(0, 256, length * dtype.itemsize, np.uint8).view(dtype)
    kind = random.integers(0, 4, parts(values).size)
    if dtype.kind == "b":
        values[kind < 2] = False
    elif is_inexact(dtype):
        limits = ml_dtypes.finfo(dtype)
        special = [0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
        parts(values)[kind < 2] = random.normal(size=kind.size)[kind < 2]
        parts(values)[kind == 2] = random.choice(np.array(special, float), kind.size)[kind == 2]
    return values


def misaligned(array):
    """A copy at an odd address, and the bytes around it."""
    memory = np.full(array.nbytes + 129, 0xA5, np.uint8)
    memory[1:-128] = array.view(np.uint8)
    return memory[1:-128].view(array.dtype), memory


def test_type_sizes_and_partial_types():
    assert len(set(TYPE_CODES.values())) == 15
    for name, code in TYPE_CODES.items():
        assert lib.kf_type_size(code) == np.dtype(name).itemsize
        partial = "float32" if np.dtype(name) in HALVES else name
        assert lib.kf_partial_type(code) == TYPE_CODES[partial]


@pytest.mark.parametrize("name", TYPE_CODES)
def test_every_op_length_and_operand_count(instructions, name):
    dtype = np.dtype(name)
    random = np.random.default_rng(TYPE_CODES[name])
    for op in UFUNCS:
        for count, divisor in [(1, 1), (1, 3), (2, 1), (2, 2), (3, 3), (4, 1), (9, 8)]:
            divisor = divisor if is_inexact(dtype) else 1
            operands = [misaligned(sample(random, dtype, 1000))[0] for _ in range(count)]
            wanted = expected(dtype, operands, op, divisor)
            for length in LENGTHS if count == 2 else [1, 1000]:
                target, memory = misaligned(np.zeros(length, dtype))
                reduce(target, operands, op, divisor)
                assert target.tobytes() == wanted[:length].tobytes(), (op, count, divisor, length)
                assert memory[0] == 0xA5 and (memory[-128:] == 0xA5).all()
            for position in {0, count // 2, count - 1}:
                copies = [x.copy() for x in operands]
                assert_same_bits(reduce(copies[position], copies, op, divisor), wanted)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_halves_mix_with_float32_partials(instructions, half):
    random = np.random.default_rng(1)
    single = np.dtype(np.float32)
    for op in UFUNCS:
        for types in [(half, half), (single, half), (half, single), (single, single, half)]:
            operands = [sample(random, dtype, 333) for dtype in types]
            for dtype in (half, single):
                actual = reduce(np.empty(333, dtype), operands, op, 3)
                assert_same_bits(actual, expected(dtype, operands, op, 3))


def conversions(half):
    """Every half value to widen, and the floats at and around every rounding boundary to narrow."""
    values = np.arange(1 << 16, dtype=np.uint16).view(half)
    exact = values.astype(np.float64)
    ties = np.append((exact[:-1] + exact[1:]) / 2, [65520, -65520]).astype(np.float32)
    bits = np.concatenate([values.astype(np.float32), ties]).view(np.uint32)
    bits = np.append(bits, np.uint32([0x7F7F8000, 0xFF7F8000]))  # bfloat16 overflows here
    near = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    return [(near.dtype, [values]), (half, [near])]


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_every_half_value_and_rounding_boundary_converts(instructions, half):
    for dtype, operands in conversions(half):
        actual = reduce(np.empty(operands[0].size, dtype), operands)
        assert_same_bits(actual, expected(dtype, operands))


def test_half_average_neither_overflows_nor_vanishes(instructions):
    values = np.array([30000, 2**-24], np.float16)
    assert_same_bits(reduce(np.empty_like(values), [values] * 4, "avg", 4), values)


def test_complex_product_is_close_to_numpys():
    a, b = np.random.default_rng(2).normal(size=(2, 200)).view(np.complex128)
    np.testing.assert_allclose(reduce(np.empty_like(a), [a, b], "prod"), a * b, rtol=1e-14)


@pytest.mark.parametrize("op", ["min", "max"])
def test_of_two_zeros_the_later_wins(instructions, op):
    zeros = np.array([0.0, -0.0] * 50, np.float32)
    assert_same_bits(reduce(np.empty_like(zeros), [zeros, -zeros], op), -zeros)


def test_the_threads_rounding_mode_is_ignored_and_kept(instructions):
    operands = list(np.random.default_rng(3).normal(size=(2, 100)))
    wanted = operands[0] + operands[1]
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    libm = ctypes.CDLL("libm.so.6")
    libm.fesetround(upward)
    try:
        actual = reduce(np.empty(100), operands)
        rounded_upward = operands[0] + operands[1]
    finally:
        libm.fesetround(0)
    assert_same_bits(actual, wanted)
    assert (rounded_upward != wanted).any()


def test_the_environment_selects_the_instructions():
    def run(value):
        code = "from kungfu import native; print(native.selected_instructions())"
        environment = os.environ | {"KUNGFU_INSTRUCTIONS": value}
        return subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )

    assert run("").stdout.strip() == native.available_instructions()[0]
    assert run("Portable").stdout.strip() == "portable"
    refusal = run("mmx").stderr
    assert "'mmx'" in refusal and "portable, or unset it" in refusal


@pytest.mark.skipif(platform.machine() == "aarch64", reason="the other tests run NEON itself")
@np.errstate(all="ignore")
@pytest.mark.slow
def test_neon_under_emulation(tmp_path):
    compiler, emulator = map(require_program, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])
    sources = [ROOT / "tests/native/reduce_filter.c", *ROOT.glob("native/src/kernels/*.c")]
    flags = ["-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-static"]
    program = tmp_path / "reduce_filter"
    flags += [f"-I{ROOT}/native/include", f"-I{ROOT}/native/src"]
    subprocess.run([compiler, *flags, *sources, "-o", program], check=True)

    random = np.random.default_rng(4)
    data = random.bytes(10_001)
    checksums = subprocess.check_output([emulator, program, "crc32c"], input=data).split()
    assert list(map(int, checksums)) == [native.lib.kf_crc32c(data, len(data), True)] * 2
    for x in map(hard_to_round, ["float32", "float64"]):
        command = [emulator, program, "int8", str(TYPE_CODES[x.dtype.name])]
        assert subprocess.check_output(command, input=x.tobytes()) == rounded_to_int8(x)
    cases = [(*case, "sum", 1) for half in HALVES for case in conversions(half)]
    for dtype, op in itertools.product(map(np.dtype, TYPE_CODES), UFUNCS):
        for count, length in [(2, 1), (2, 333), (3, 333), (4, 70)]:
            operands = [sample(random, dtype, length) for _ in range(count)]
            if dtype in HALVES and count == 3:
                operands[0] = sample(random, np.dtype(np.float32), length)
            cases.append((dtype, operands, op, count if is_inexact(dtype) else 1))

    requests = bytearray()
    for dtype, operands, op, divisor in cases:
        header = [TYPE_CODES[dtype.name], len(operands), operands[0].size, OP_CODES[op], divisor]
        requests += np.int32(header).tobytes()
        for operand in operands:
            requests += np.int32(TYPE_CODES[operand.dtype.name]).tobytes() + operand.tobytes()
    wanted = np.concatenate([expected(*case).view(np.uint8) for case in cases])
    for path in ("neon", "portable"):
        results = subprocess.check_output([emulator, program, path], input=requests)
        assert_same_bits(np.frombuffer(results, np.uint8), wanted)
