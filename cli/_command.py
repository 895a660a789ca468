"""What the launch commands share: from a command line to a supervised job."""

import contextlib
import gc
import os
import sys
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple

from kungfu.cli._errors import CommandLineError, run_command
from kungfu.cli._supervisor import Supervisor, supervise
from kungfu.cli.flags import (
    ELASTIC_ONLY,
    REFUSED,
    SECTIONS,
    VARIABLES,
    Flag,
    LaunchOptions,
    describe_flags,
    parse_flags,
)
from kungfu.cluster.environment import parse_duration


class LaunchCommand(NamedTuple):
    """A command that takes the launcher's flags and a program, and runs `body` with them."""

    name: str
    description: str
    examples: str
    body: Callable[[Supervisor], Awaitable[None]]
    always_ssh: bool = False
    fields: Collection[str] | None = None
    """The options that it takes, if not all."""

    def main(self, argv: Sequence[str] | None = None) -> int:
        if argv is None:  # The process is ours. Collecting its modules would only slow its exit.
            gc.freeze()
        _fill_closed_descriptors()
        for file in (sys.stdout, sys.stderr):  # We write past their buffers.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                file.flush()
        return run_command(self.name, self._run, self._help, argv)

    def _sections(self) -> dict[str, list[Flag]]:
        sections = {
            title: [flag for flag in flags if self.fields is None or flag.field in self.fields]
            for title, flags in SECTIONS.items()
        }
        return {title: flags for title, flags in sections.items() if flags}

    def _run(self, argv: Sequence[str]) -> int:
        flags = [flag for section in self._sections().values() for flag in section]
        parsers = {flag.field: flag.parse for flag in flags}
        values, arguments = parse_flags(flags, argv, REFUSED)
        if not arguments:
            raise CommandLineError(f"no program to run. Write: {self.name} [flags] program [args]")
        nested = "KUNGFU_INIT_CLUSTER_VERSION" in os.environ  # We are a worker of another job.
        for variable, field in VARIABLES.items():
            outer = nested and field in ("rendezvous", "job_id")
            if field in parsers and field not in values and not outer:
                _read_variable(variable, parsers[field], field, values)
        _read_variable("KUNGFU_LINK_TIMEOUT", _positive_duration, "link_timeout", values)
        options = LaunchOptions(arguments, [self.name, *argv], always_ssh=self.always_ssh, **values)
        for flag in ELASTIC_ONLY:
            is_given = getattr(options, flag.field) != getattr(LaunchOptions, flag.field)
            if is_given and not options.is_elastic:
                name = flag.names.split()[0]
                raise CommandLineError(f"-{name} is for elastic jobs. Add -min-np, -max-np or -w")
        if not options.is_elastic and (options.input_rank or 0) >= options.size:
            raise CommandLineError(f"-stdin needs a rank below -np, which is {options.size}")
        return supervise(self.body, options)

    def _help(self) -> str:
        return (
            f"usage: {self.name} [flags] program [arguments]\n\n{self.description}\n\n"
            "Flags take one dash or two, as -x VALUE or -x=VALUE, and end at the program.\n"
            f"{describe_flags(self._sections())}\n\nExamples:\n{self.examples.rstrip()}"
        )


def _read_variable(
    name: str, parse: Callable[[str], Any], field: str, values: dict[str, Any]
) -> None:
    if text := os.environ.get(name, "").strip():
        try:
            values[field] = parse(text)
        except ValueError as error:
            raise CommandLineError(f"bad value for {name}: {error}") from None


def _positive_duration(text: str) -> float:
    if seconds := parse_duration(text):
        return seconds
    raise ValueError("it must be above zero. For a long wait, write 1000h")


def _fill_closed_descriptors() -> None:
    """Opens /dev/null as 0 to 2 where closed, or a socket of ours would get the workers' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
