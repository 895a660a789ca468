"""Inputs that any rank can rebuild, and NumPy's answers for them."""

import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = ["float16", "bfloat16"]
DTYPES = ["bool", *INTEGERS, *HALVES, "float32", "float64", "complex64", "complex128"]
_UFUNCS = {"sum": np.add, "avg": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}


def ops_for(dtype):
    return [op for op in _UFUNCS if op != "avg" or dtype not in ("bool", *INTEGERS)]


def values(rank, shape, dtype="float32", op="sum"):
    """Distinct values whose reduction over 8 ranks is exact in float32, whatever the order.

    Sums of the half types are not exact in those types, so rounding a partial sum shows.
    """
    random = np.random.default_rng([rank, 7])
    if dtype == "bfloat16":
        # The import takes most of a second, in every rank.
        from ml_dtypes import bfloat16 as dtype
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < (0.9 if op in ("min", "prod") else 0.1))
    if dtype.kind in "iu":
        return np.asarray(random.integers(0, 2**64, shape, np.uint64)).astype(dtype)
    limit = 3 if op == "prod" else 2000
    numbers = random.integers(-limit, limit + 1, shape, np.int16)
    if dtype.kind == "c":
        numbers = numbers + 1j * random.integers(-limit, limit + 1, shape, np.int16)
    return np.asarray(numbers).astype(dtype)


def reduced(inputs, op="sum"):
    dtype = inputs[0].dtype
    wide = np.float32 if dtype.name in HALVES else dtype
    result = _UFUNCS[op].reduce(np.stack(inputs).astype(wide), axis=0, dtype=wide)
    if op == "avg" and dtype.kind == "c":
        # NumPy's complex division multiplies by a rounded reciprocal.
        result = result.real / len(inputs) + 1j * (result.imag / len(inputs))
    elif op == "avg":
        result = result / wide(len(inputs)) if dtype.name in HALVES else result / len(inputs)
    return np.asarray(result).astype(dtype)


def scanned(inputs, rank, op="sum", exclusive=False):
    if rank or not exclusive:
        return reduced(inputs[: rank + (not exclusive)], op)
    dtype = inputs[0].dtype
    if dtype.kind in "iu":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        top = complex(np.inf, np.inf) if dtype.kind == "c" else np.inf
        ends = (False, True) if dtype.kind == "b" else (-top, top)
    return np.full_like(inputs[0], {"prod": 1, "max": ends[0], "min": ends[1]}.get(op, 0))


def assert_same(actual, expected, context=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    if not np.array_equal(actual, expected):
        wrong = np.flatnonzero(actual != expected)
        raise AssertionError(f"{context}: {wrong.size} wrong values, the first at {wrong[0]}")


def hard_to_round(dtype):
    """Blocks of zeros, of subnormal, usual and huge values, of ties, and of no finite value."""
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = [0, limits.smallest_subnormal * 3, limits.tiny, 1, limits.max]
    blocks = [random.uniform(-1, 1, 256) * size for size in sizes]
    blocks[4][:2] = limits.max, -limits.max
    specials = [np.nan, -np.nan, np.inf, -np.inf]
    blocks += [np.arange(-252, 4) / 2, specials * 64, [*specials, *blocks[3][4:]]]
    return np.concatenate([*blocks, blocks[3][:100]]).astype(dtype)


@np.errstate(all="ignore")
def rounded_to_int8(x):
    """The bytes of its packed form, then of its unpacked values, then of their errors."""
    real, packed, unpacked = x.dtype.type, b"", x.copy()
    for start in range(0, x.size, 256):
        block = x[start : start + 256]
        finite = np.isfinite(block)
        largest = np.abs(block[finite]).max(initial=0)
        codes = np.rint(block / (largest or real(1)) * real(126))
        codes = np.nan_to_num(codes, nan=-128, posinf=127, neginf=-127).astype(np.int8)
        packed += largest.tobytes() + codes.tobytes()
        values = codes.astype(real) * (real(1) / real(126)) * largest
        specials = np.where(np.isnan(block), real("nan"), block)
        unpacked[start : start + 256] = np.where(finite, values, specials)
    return packed + unpacked.tobytes() + np.where(np.isfinite(x), x - unpacked, 0).tobytes()
