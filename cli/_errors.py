"""Ending a command with a message and an exit status, instead of a traceback."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence

from kungfu.cli.agent import explain_limit
from kungfu.native import KungFuError


class LaunchError(Exception):
    """The job cannot start or go on."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class CommandLineError(LaunchError):
    """The command line is wrong, and nothing was started."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


class HelpRequested(Exception):
    """The command line has -h."""


class VersionRequested(Exception):
    """The command line has -version."""


def run_command(
    name: str,
    run: Callable[[Sequence[str]], int | None],
    describe: Callable[[], str],
    argv: Sequence[str] | None,
    topic: str = "flags",
) -> int:
    """Calls `run` with the command line, and returns the exit status. `describe` gives the help."""
    try:
        return run(sys.argv[1:] if argv is None else argv) or 0
    except HelpRequested:
        say(describe())
        return 0
    except VersionRequested:
        from importlib.metadata import version

        say(version("kungfu-collective"))
        return 0
    except (LaunchError, KungFuError) as error:
        hint = f"\n{name} -h explains the {topic}." * isinstance(error, CommandLineError)
        say(f"{name}: {error}{hint}", descriptor=2)
        return error.status if isinstance(error, LaunchError) else 1
    except (KeyboardInterrupt, BrokenPipeError):
        return 1
    except Exception as error:
        if not (limit := explain_limit(error)):
            raise
        say(f"{name}: {limit}", descriptor=2)
        return 1


def say(text: str, descriptor: int = 1) -> None:
    """Writes a line, unless its reader has left."""
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as file:
        file.write(os.fsencode(f"{text}\n"))
