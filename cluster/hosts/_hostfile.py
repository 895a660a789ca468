"""Hostfiles, in the spellings of KungFu, Open MPI and MPICH.

A line is a host as `-H` spells it, then any `key=value` settings. `#` starts a comment.
"""

import os
import re
import unicodedata
from dataclasses import replace

from kungfu.cluster.hosts._host_list import (
    Host,
    add_host,
    parse_entry,
    parse_name,
    parse_number,
    parse_user,
    shorten,
)
from kungfu.transport.text import decode_text, remove_invisible_marks

MAX_HOSTFILE_BYTES = 4 << 20

_ALIASES = {
    "slot": "slots",
    "cpu": "slots",
    "count": "slots",
    "slots_max": "max_slots",
    "max_cpu": "max_slots",
    "max_count": "max_slots",
    "username": "user",
    "user_name": "user",
}
_KEYS = ("slots", "max_slots", "public_addr", "ifhn", "user", "port", "binding")


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    """Reads a hostfile. A `ValueError` cites the line; the slots of a repeated host add up."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_HOSTFILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from error
    if hosts := parse_hostfile(data, str(path)):
        return hosts
    raise ValueError(f"{path} lists no hosts. Write one on each line, like: node1 slots=4")


def parse_hostfile(data: bytes, path: str, slots: int = 1) -> list[Host]:
    """Reads a hostfile's bytes. A host whose line gives no number has `slots`."""
    if len(data) > MAX_HOSTFILE_BYTES:
        raise ValueError(
            f"{path} is over {MAX_HOSTFILE_BYTES >> 20} MiB, too large to be a hostfile"
        )
    hosts: dict[str, Host] = {}
    for number, line in enumerate(re.split(r"\r*\n|\r", decode_text(data)), start=1):
        try:
            for host in _parse_line(line, slots):
                add_host(hosts, host)
        except ValueError as error:
            raise ValueError(f"{path}, line {number} ({shorten(line.strip())}): {error}") from None
    return list(hosts.values())


def _parse_line(line: str, default_slots: int) -> list[Host]:
    if "\0" in line:
        raise ValueError("it holds zero bytes. Save the file as UTF-8")
    line = unicodedata.normalize("NFKC", line).partition("#")[0]
    line = " ".join(remove_invisible_marks(line).split())
    line = re.sub(r" ?= ?", "=", line)
    line = re.sub(r"(?<!:) ?: ?(?=\d)", ":", line)
    words = line.replace(",", " ").split()
    if not words:
        return []
    if "," in line and not any("=" in word or word.isdigit() for word in words):
        entries = filter(None, map(str.strip, line.split(",")))
        return [_parse_entry(entry, default_slots) for entry in entries]
    host, counted = parse_entry(words[0]), _gives_slots(words[0])
    settings = _parse_settings(words[1:])
    if not counted and not {"slots", "max_slots"} & settings.keys():
        host = replace(host, slots=default_slots)
    if "slots" in settings:
        slots = parse_number("slots", settings["slots"])
        if counted and host.slots != slots:
            raise ValueError(f"it gives both {host.slots} and {slots} slots. Keep one")
        host = replace(host, slots=slots)
    if "max_slots" in settings:
        limit = parse_number("max_slots", settings["max_slots"])
        if host.slots > limit:
            raise ValueError(f"its {host.slots} slots are more than max_slots={limit}")
        if "slots" not in settings and not counted:
            host = replace(host, slots=limit)
    if "ifhn" in settings:  # MPICH logs in at the first name, and its ranks talk at this one.
        host = replace(host, name=parse_name(settings["ifhn"]), public_address=host.name)
    if "public_addr" in settings:
        host = replace(host, public_address=parse_name(settings["public_addr"]))
    if "user" in settings:
        host = replace(host, user=parse_user(settings["user"]))
    if "port" in settings:
        host = replace(host, ssh_port=parse_number("port", settings["port"]))
    return [host]


def _gives_slots(entry: str) -> bool:
    return re.fullmatch(r"(.*\]|[^:]*):\d+(:.*)?", entry) is not None


def _parse_entry(entry: str, default_slots: int) -> Host:
    host = parse_entry(entry)
    return host if _gives_slots(entry) else replace(host, slots=default_slots)


def _parse_settings(words: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            if "binding" in settings:  # Its value is a list, split at the commas with the line.
                continue
            if not word.isdigit():
                raise ValueError(
                    f"unexpected {shorten(word)}. Write one host on each line, like: node1 slots=4"
                )
            key, value = "slots", word
        key = key.lower().replace("-", "_")
        key = _ALIASES.get(key, key)
        if key not in _KEYS:
            raise ValueError(f"unknown setting {shorten(key)}. Known are: {', '.join(_KEYS)}")
        if key in settings:
            raise ValueError(f"it gives {key} twice. Keep one")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        settings[key] = value[1:-1] if quoted else value
    return settings
