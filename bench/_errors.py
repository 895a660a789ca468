import shlex
import sys


class BenchError(Exception):
    """Ends the command with its message and no traceback."""

    status = 1


class UsageError(BenchError):
    status = 2


def pip_command(packages: str, python: str = sys.executable) -> str:
    return f"{shlex.quote(python)} -m pip install {packages}"
