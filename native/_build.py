"""Describes the C library to cffi. Run by `pip install`, never imported by the package.

Python sees what `include/` declares. Those headers therefore hold plain declarations only.
"""

import os
import re
from pathlib import Path

from cffi import FFI

_INCLUDE = Path("native/include")
_SOURCE = Path("native/src")


def _declarations(header: Path, seen: set[Path]) -> str:
    """The header's text as cffi can parse it, after that of the headers it includes."""
    if header in seen:
        return ""
    seen.add(header)
    text = header.read_text()
    included = re.findall(r'^#include "(.+)"', text, flags=re.MULTILINE)
    before = "".join(_declarations(_INCLUDE / name, seen) for name in included)
    return before + re.sub(r"^#(include|pragma).*", "", text, flags=re.MULTILINE)


_headers = sorted(_INCLUDE.glob("*.h"))
_seen: set[Path] = set()
# Fused multiply-adds round differently, and results must not depend on the instruction set.
_flags = ["-std=gnu11", "-O3", "-Wall", "-Wextra", "-ffp-contract=off", "-fvisibility=hidden"]
# A small call makes dozens of calls into Python and the C library. This saves a jump in each.
_flags.append("-fno-plt")
_extra = os.environ.get("KUNGFU_BUILD_FLAGS", "").split()

builder = FFI()
builder.cdef("".join(_declarations(header, _seen) for header in _headers))
builder.set_source(
    "kungfu.native._library",
    "".join(f'#include "{header.name}"\n' for header in _headers),
    sources=[str(path) for path in sorted(_SOURCE.glob("*/*.c"))],
    depends=[str(path) for path in [*_headers, *sorted(_SOURCE.glob("*/*.h"))]],
    include_dirs=[str(_INCLUDE), str(_SOURCE)],
    define_macros=[("_GNU_SOURCE", "1")],
    libraries=["dl", "pthread"],
    extra_compile_args=_flags + _extra,
    extra_link_args=_extra,
)
