"""Parsers of the flags' values. Each raises `ValueError` with what it expected."""

import os
import re
import shlex
import socket
from collections.abc import Callable

from kungfu.cli.flags._parser import some_text, suggest, whole_number
from kungfu.cluster.environment import discover_job, parse_duration
from kungfu.cluster.hosts import parse_hosts

LOG_LEVELS = ("DEBUG", "INFO", "WARN", "ERROR")

port = whole_number(1, 65535)
port_or_zero = whole_number(0, 65535)
positive_count = whole_number(1, 65535)


def port_range(text: str) -> range:
    first, dash, last = text.partition("-")
    if not dash or port(first) > port(last):
        raise ValueError("expected FIRST-LAST, such as 10000-11000")
    return range(int(first), int(last) + 1)


def one_host(text: str) -> str:
    bare_ipv6 = text.count(":") > 1 and "[" not in text
    hosts = parse_hosts(f"[{text}]" if bare_ipv6 else text)
    if len(hosts) > 1:
        raise ValueError("expected one host, the one that this command runs on")
    return hosts[0].name


def family(text: str) -> int:
    if text not in ("4", "6"):
        raise ValueError("expected 4 or 6")
    return socket.AF_INET if text == "4" else socket.AF_INET6


def strategy(text: str) -> str:
    from kungfu.collective import STRATEGY_NAMES  # Here, because it is slow to import.

    name = text.upper().replace("-", "_")
    if name not in STRATEGY_NAMES:
        close = suggest(name, STRATEGY_NAMES)
        raise ValueError(f"{text!r} is not one of {', '.join(STRATEGY_NAMES)}.{close}")
    return name


def existing_file(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {text!r}")
    return path


def export(text: str) -> list[tuple[str, str]]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("expected NAME or NAME=VALUE, one variable for each -x")
    if name == "KUNGFU_JOB_SECRET" and equals:
        raise ValueError("every user can read a command line. Export the secret instead")
    if not equals and name not in os.environ:
        raise ValueError(f"{name} is not set. Export it, or write -x {name}=VALUE")
    return [(name, value if equals else os.environ[name])]


def command(text: str) -> list[str]:
    return shlex.split(some_text(text.strip()))


def store_url(text: str) -> str:
    try:
        discover_job({"KUNGFU_RANK": "0", "KUNGFU_SIZE": "1", "KUNGFU_RENDEZVOUS": some_text(text)})
    except ValueError as error:
        raise ValueError(str(error).removeprefix("KUNGFU_RENDEZVOUS: ")) from None
    return text


def job_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text):
        raise ValueError("expected up to 64 letters, digits, dots, dashes and underscores")
    return text


def interfaces(text: str) -> list[str]:
    return [some_text(name.strip()) for name in text.split(",")]


def log_level(text: str) -> str:
    level = text.upper().removesuffix("ING")
    level = {"TRACE": "DEBUG", "FATAL": "ERROR"}.get(level, level)
    if level not in LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(LOG_LEVELS)}")
    return level


def at_least(seconds: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if (duration := parse_duration(text)) < seconds:
            raise ValueError(f"expected at least {seconds:g}s")
        return duration

    return parse


def cooldown(text: str) -> tuple[float, float]:
    pauses = [parse_duration(word) for word in text.replace(",", " ").split()]
    if len(pauses) != 2 or pauses[0] > pauses[1]:
        raise ValueError("expected the first pause and then the longest, such as 10s 5m")
    return pauses[0], pauses[1]


def elastic_mode(text: str) -> str:
    if text not in ("", "reload"):
        raise ValueError("expected reload, or an empty value")
    return text


def version(text: str) -> int:
    return -1 if re.fullmatch("-[1-9][0-9]*", text) else whole_number(0, 2**30)(text)


def config_url(text: str) -> str | None:
    from kungfu.cluster.config import ConfigSource

    return ConfigSource(text).url if text else None
