"""Errors that end `kungfu-bench` with a message."""

import importlib.util
import shlex
import sys

__all__ = ["BenchError", "BenchUsageError"]


class BenchError(Exception):
    """Ends the command with its message and no traceback."""

    status = 1


class BenchUsageError(BenchError):
    """The command line asks for what cannot be done here."""

    status = 2


def pip_command(packages: str, python: str = sys.executable) -> str:
    return f"{shlex.quote(python)} -m pip install {packages}"


def require_package(flag: str, package: str, module: str | None = None) -> None:
    if importlib.util.find_spec(module or package) is None:
        raise BenchUsageError(f"{flag} needs {package}: {pip_command(package)}")
