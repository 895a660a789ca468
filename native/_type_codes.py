"""The C library's numbers for element types and reduction operations."""

from kungfu.native._library import lib

_TYPE_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)

# Keyed by NumPy's dtype name.
TYPE_CODES: dict[str, int] = {name: getattr(lib, f"KF_{name.upper()}") for name in _TYPE_NAMES}

# An average is a sum with a divisor.
OP_CODES: dict[str, int] = {
    "sum": lib.KF_SUM,
    "avg": lib.KF_SUM,
    "min": lib.KF_MIN,
    "max": lib.KF_MAX,
    "prod": lib.KF_PROD,
}
