"""Errors that end `kungfu-bench` with a message."""

import importlib.util
import shlex
import sys

from kungfu.cli import CommandLineError as BenchUsageError
from kungfu.cli import LaunchError as BenchError

__all__ = ["BenchError", "BenchUsageError"]


def pip_command(packages: str, python: str = sys.executable) -> str:
    return f"{shlex.quote(python)} -m pip install {packages}"


def require_package(flag: str, package: str, module: str | None = None) -> None:
    if importlib.util.find_spec(module or package) is None:
        raise BenchUsageError(f"{flag} needs {package}: {pip_command(package)}")
