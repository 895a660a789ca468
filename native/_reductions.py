"""The element types, operations and instruction sets with which the C library reduces."""

import itertools
import os

from kungfu.native._library import ffi, lib

# Keyed by NumPy's dtype name.
TYPE_CODES: dict[str, int] = {
    name.removeprefix("KF_").lower(): code
    for code, name in sorted(ffi.typeof("enum kf_type").elements.items())
}

# An average is a sum with a divisor.
OP_CODES: dict[str, int] = {
    "sum": lib.KF_SUM,
    "avg": lib.KF_SUM,
    "min": lib.KF_MIN,
    "max": lib.KF_MAX,
    "prod": lib.KF_PROD,
}


def available_instructions() -> list[str]:
    """The instruction sets that this processor has, fastest first. All give the same bits."""
    names = itertools.takewhile(bool, map(lib.kf_instructions_available, itertools.count()))
    return [ffi.string(name).decode() for name in names]


def selected_instructions() -> str:
    return str(ffi.string(lib.kf_instructions_selected()).decode())


def describe_methods() -> str:
    """The ways of handling payloads that were chosen for this processor."""
    copy, checksum = (
        ffi.string(f()).decode() for f in (lib.kf_copy_method, lib.kf_checksum_method)
    )
    return f"reduces with {selected_instructions()}, copies with {copy}, checksums with {checksum}"


def select_instructions(name: str) -> None:
    available = available_instructions()
    if name not in available:
        raise ValueError(
            f"This processor cannot reduce with the instruction set {name!r}. "
            f"Set KUNGFU_INSTRUCTIONS to one of {', '.join(available)}, or unset it."
        )
    lib.kf_instructions_select(name.encode())


if _requested := os.environ.get("KUNGFU_INSTRUCTIONS", "").strip().lower():
    select_instructions(_requested)
