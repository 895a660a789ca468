"""Reads single environment variables. An empty one counts as unset, and errors name it."""

import re
from collections.abc import Mapping
from typing import TypeVar

from kungfu.cluster._errors import ConfigurationError

Environ = Mapping[str, str]
T = TypeVar("T")

_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "m": 60.0,
    "h": 3600.0,
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = f"({_NUMBER})({'|'.join(_SECONDS_PER_UNIT)})"
# Go's own limit, 2**63 ns. Beyond it, the timeouts of locks and sockets overflow.
_LONGEST_DURATION = 9.2e9


def parse_duration(text: str) -> float:
    """Seconds in a Go-style duration such as `200ms` or `1m30s`. A bare number is seconds."""
    spelled = text.strip()
    if re.fullmatch(_NUMBER, spelled):
        seconds = float(spelled)
    elif re.fullmatch(f"(?:{_TERM})+", spelled):
        terms = re.findall(_TERM, spelled)
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)
    else:
        raise ValueError(f"{text!r} is not a duration. Write it like 200ms, 30s, 1m30s or 2h.")
    if seconds > _LONGEST_DURATION:
        raise ValueError(f"{text!r} is too long a duration. The limit is 290 years.")
    return seconds


def read_text(environ: Environ, name: str) -> str | None:
    return environ.get(name, "").strip() or None


def read_duration(environ: Environ, name: str, default: float) -> float:
    text = read_text(environ, name)
    if text is None:
        return default
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise ConfigurationError(f"{name}: {error}") from None
    if seconds == 0:
        raise ConfigurationError(
            f"{name} is {text!r}, but must be above zero. For a long wait, write 1000h."
        )
    return seconds


def read_choice(environ: Environ, name: str, choices: Mapping[str, T], default: T) -> T:
    text = read_text(environ, name)
    if text is None:
        return default
    if text.lower() not in choices:
        raise ConfigurationError(f"{name} is {text!r}, but must be one of {', '.join(choices)}.")
    return choices[text.lower()]


def read_integer(environ: Environ, name: str) -> int | None:
    text = read_text(environ, name)
    if text is None:
        return None
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ConfigurationError(f"{name} is {text!r}, but must be a whole number, 0 or more.")
    return int(text)
