"""`kungfu-ctl`: looks into a running job, resizes it, or checks the hosts for one."""

import sys
from collections.abc import Sequence

from kungfu.cli._errors import CommandLineError, run_command
from kungfu.cli.flags import describe_flags, parse_flags, suggest
from kungfu.cli.subcommands import DOCTOR, JOB_FLAGS, RESIZE, STATUS, Subcommand

__all__ = ["main"]

_NAME = "kungfu-ctl"
_SUBCOMMANDS: dict[str, Subcommand] = {"status": STATUS, "resize": RESIZE, "doctor": DOCTOR}

_EXAMPLES = """\
  The only job that you run on this machine:
    kungfu-ctl status
  One of several, waiting until it has changed:
    kungfu-ctl resize 4 -job-id resnet-7 -wait 5m
  From another machine, with the job's secret:
    kungfu-ctl resize 4 -rendezvous tcp://node1:38080
  Before a first job on two hosts:
    kungfu-ctl doctor -H node1,node2"""


def _help() -> str:
    lines = [f"usage: {_NAME} [flags] COMMAND [arguments]", "", "Commands:"]
    sections = {"Which job": JOB_FLAGS}
    for name, subcommand in _SUBCOMMANDS.items():
        lines += [f"  {name} {subcommand.arguments}".rstrip(), f"        {subcommand.help}"]
        if subcommand.flags:
            sections[f"For {name}"] = subcommand.flags
    return "\n".join([*lines, describe_flags(sections), "", "Examples:", _EXAMPLES])


def _run(argv: Sequence[str]) -> None:
    values, rest = parse_flags(JOB_FLAGS, argv, {})
    if not rest:
        raise CommandLineError(f"no command. These exist: {', '.join(_SUBCOMMANDS)}")
    name, *rest = rest
    if name not in _SUBCOMMANDS:
        raise CommandLineError(f"unknown command {name!r}.{suggest(name, list(_SUBCOMMANDS))}")
    subcommand = _SUBCOMMANDS[name]
    words: list[str] = []
    while rest:
        more, rest = parse_flags([*JOB_FLAGS, *subcommand.flags], rest, {})
        values, words, rest = values | more, words + rest[:1], rest[1:]
    if len(words) != len(subcommand.arguments.split()):
        raise CommandLineError(f"write: {_NAME} {name} {subcommand.arguments}".rstrip())
    subcommand.run(words, values)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_NAME, _run, _help, argv, "commands")


if __name__ == "__main__":
    sys.exit(main())
