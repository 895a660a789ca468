"""Installs each top-level folder as one layer of the package `kungfu`, and builds the C library."""

import sys
import sysconfig
from pathlib import Path

from setuptools import setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "KungFu cannot be built for free-threaded Python, which lacks the stable C API. "
        f"Use the usual build: python3.{sys.version_info.minor}, with no t."
    )

LAYERS = ["native", "transport", "collective", "cluster", "cli", "bench"]
FOLDERS = {"kungfu": "api"} | {f"kungfu.{layer}": layer for layer in LAYERS}

setup(
    package_dir=FOLDERS,
    packages=[
        ".".join([package, *marker.parent.relative_to(folder).parts])
        for package, folder in FOLDERS.items()
        for marker in sorted(Path(folder).rglob("__init__.py"))
    ],
    package_data={"kungfu": ["py.typed"]},
    include_package_data=False,
    cffi_modules=["native/_build.py:builder"],
    # A newer Python's headers count references in ways that an older one does not know.
    options={"bdist_wheel": {"py_limited_api": f"cp3{sys.version_info.minor}"}},
)
