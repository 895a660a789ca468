"""Describes the C library to cffi. Run by `pip install`, never imported by the package.

Python sees what `include/` declares. Those headers therefore hold plain declarations only.
"""

import os
import re
from graphlib import TopologicalSorter
from pathlib import Path

from cffi import FFI

_INCLUDE = Path("native/include")
_SOURCE = Path("native/src")

_headers = {path.name: path.read_text() for path in sorted(_INCLUDE.glob("*.h"))}
_included = {name: re.findall(r'(?m)^#include "(.+)"', text) for name, text in _headers.items()}
_text = "".join(_headers[name] for name in TopologicalSorter(_included).static_order())
# Fused multiply-adds round differently, and results must not depend on the instruction set.
_flags = ["-std=gnu11", "-O3", "-Wall", "-Wextra", "-ffp-contract=off", "-fvisibility=hidden"]
# A small call makes dozens of calls into Python and the C library. This saves a jump in each.
_flags.append("-fno-plt")
_extra = os.environ.get("KUNGFU_BUILD_FLAGS", "").split()

builder = FFI()
builder.cdef(re.sub(r"(?m)^#(include|pragma).*", "", _text))
builder.set_source(
    "kungfu.native._library",
    "".join(f'#include "{name}"\n' for name in _headers),
    sources=[str(path) for path in sorted(_SOURCE.glob("*/*.c"))],
    depends=[str(path) for path in sorted([*_INCLUDE.glob("*.h"), *_SOURCE.glob("*/*.h")])],
    include_dirs=[str(_INCLUDE), str(_SOURCE)],
    define_macros=[("_GNU_SOURCE", "1")],
    libraries=["dl", "pthread"],
    extra_compile_args=_flags + _extra,
    extra_link_args=_extra,
)
