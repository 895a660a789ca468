"""Flags in Go's spelling: `-x v`, `--x v`, `-x=v` and `-b=false`, ending at the program.

argparse cannot do this: it takes `-nq` for `-n q`, abbreviates, and has no `-b=false`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kungfu.cli._errors import CommandLineError, HelpRequested, VersionRequested


class Flag(NamedTuple):
    """One flag: its spellings, the field that it sets, and its help."""

    names: str
    """The spellings, separated by spaces. Help shows the first."""
    field: str
    value: str
    """What help calls the value, in as many words as it has. A flag without one is a switch."""
    parse: Callable[[str], Any]
    help: str
    repeats: bool = False
    """Whether `parse` gives a list, to which each use of the flag adds."""


def boolean(text: str) -> bool:
    if text.lower() in ("1", "t", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "f", "false", "off", "no"):
        return False
    raise ValueError("expected true or false")


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 20 and low <= int(text) <= high):
            raise ValueError(f"expected a whole number from {low} to {high}")
        return int(text)

    return parse


def some_text(text: str) -> str:
    if not text:
        raise ValueError("the value is empty")
    return text


def parse_flags(
    flags: Sequence[Flag], argv: Sequence[str], refused: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the values by field, and the program with its arguments, untouched."""
    by_name = {name: flag for flag in flags for name in flag.names.split()}
    values: dict[str, Any] = {}
    rest = list(argv)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        name, equals, text = word.removeprefix("-").removeprefix("-").partition("=")
        name = name.replace("_", "-")  # As torchrun allows.
        if name in ("h", "help"):
            raise HelpRequested
        if name == "version":
            raise VersionRequested
        if not equals and (opposite := by_name.get(name.removeprefix("no-"))):
            if name not in by_name and not opposite.value:
                name, equals, text = name.removeprefix("no-"), "=", "false"
        if name in refused:
            raise CommandLineError(f"-{name} is not supported: {refused[name]}")
        if name not in by_name:
            raise CommandLineError(f"unknown flag -{name[:80]}.{suggest(name, [*by_name], '-')}")
        flag = by_name[name]
        if not equals:
            if len(rest) < (words := len(flag.value.split())):
                raise CommandLineError(f"-{name} needs a value: -{name} {flag.value}")
            text, rest = " ".join(rest[:words]) if words else "true", rest[words:]
        try:
            value = flag.parse(text)
        except ValueError as error:
            raise CommandLineError(f"bad value for -{name}: {error}") from None
        values[flag.field] = [*values.get(flag.field, []), *value] if flag.repeats else value
    return values, rest


def suggest(word: str, known: Sequence[str], prefix: str = "") -> str:
    import difflib

    close = difflib.get_close_matches(word[:80], known, n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def describe_flags(sections: Mapping[str, Sequence[Flag]]) -> str:
    import textwrap

    wrap = textwrap.TextWrapper(80, break_on_hyphens=False, break_long_words=False).wrap
    lines = []
    for title, flags in sections.items():
        lines += ["", f"{title}:"]
        for flag in flags:
            spellings = ", ".join(f"-{name}" for name in flag.names.split())
            lines += [f"  {line}" for line in wrap(f"{spellings} {flag.value}")]
            lines += [f"        {line}" for line in wrap(flag.help)]
    return "\n".join(lines)
