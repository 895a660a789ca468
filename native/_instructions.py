"""Chooses the instruction set for reductions. All give the same bits, at different speeds."""

import itertools
import os

from kungfu.native._library import ffi, lib


def available_instructions() -> list[str]:
    """The instruction sets that this processor has, best first."""
    names = itertools.takewhile(bool, map(lib.kf_instructions_available, itertools.count()))
    return [ffi.string(name).decode() for name in names]


def selected_instructions() -> str:
    return str(ffi.string(lib.kf_instructions_selected()).decode())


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
