"""Reads lists of hosts, from a flag or from a hostfile of KungFu, Open MPI or MPICH.

An entry is `name[:slots[:public]]`, where an IPv6 address goes in brackets. A hostfile's line is an
entry, then any `key=value` settings. `#` starts a comment.
"""

import ipaddress
import os
import re
import unicodedata
from dataclasses import dataclass, replace

from kungfu.transport.text import decode_text, remove_invisible_marks

MAX_SLOTS = 65535
MAX_HOSTFILE_BYTES = 4 << 20

# No leading dash: a host name or a user must never read as an option of ssh.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*")
_PART = r"\[[^\]]*\]|[^:\[\]]*"
_ENTRY = re.compile(rf"({_PART})(?::([^:]*)(?::({_PART}))?)?")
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


@dataclass(frozen=True)
class Host:
    """A machine that can run `slots` ranks, which reach each other at `name`."""

    name: str
    slots: int = 1
    public_address: str | None = None
    """Where ssh reaches the host, if not at `name`."""
    user: str | None = None
    ssh_port: int | None = None


def parse_hosts(text: str) -> list[Host]:
    """Reads a list such as `node1:4,10.0.0.2:4,[::1]:2`. The slots of a repeated host add up."""
    hosts: dict[str, Host] = {}
    for entry in re.sub(r"\s+:\s+|:\s+(?=\d+\s*(?:,|$))", ":", text).replace(",", " ").split():
        try:
            host = _parse_entry(entry, default_slots=1)
        except ValueError as error:
            raise ValueError(f"bad host {_shorten(entry)}: {error}") from None
        _add_host(hosts, host)
    if not hosts:
        raise ValueError("the host list is empty. Write it like node1:4,node2:4")
    return list(hosts.values())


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
                _add_host(hosts, host)
        except ValueError as error:
            raise ValueError(f"{path}, line {number} ({_shorten(line.strip())}): {error}") from None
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
    host, settings = _parse_entry(words[0], default_slots=0), _parse_settings(words[1:])
    slots = _parse_number("slots", settings["slots"]) if "slots" in settings else host.slots
    if host.slots not in (0, slots):
        raise ValueError(f"it gives both {host.slots} and {slots} slots. Keep one")
    limit = _parse_number("max_slots", settings["max_slots"]) if "max_slots" in settings else 0
    if 0 < limit < slots:
        raise ValueError(f"its {slots} slots are more than max_slots={limit}")
    host = replace(host, slots=slots or limit or default_slots)
    if "ifhn" in settings:  # MPICH logs in at the first name, and its ranks talk at this one.
        host = replace(host, name=parse_name(settings["ifhn"]), public_address=host.name)
    if "public_addr" in settings:
        host = replace(host, public_address=parse_name(settings["public_addr"]))
    if "user" in settings:
        host = replace(host, user=_parse_user(settings["user"]))
    if "port" in settings:
        host = replace(host, ssh_port=_parse_number("port", settings["port"]))
    return [host]


def _parse_settings(words: list[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            if "binding" in settings:  # Its value is a list, split at the commas with the line.
                continue
            if not word.isdigit():
                raise ValueError(
                    f"unexpected {_shorten(word)}. Write one host on each line, like: node1 slots=4"
                )
            key, value = "slots", word
        key = key.lower().replace("-", "_")
        key = _ALIASES.get(key, key)
        if key not in _KEYS:
            raise ValueError(f"unknown setting {_shorten(key)}. Known are: {', '.join(_KEYS)}")
        if key in settings:
            raise ValueError(f"it gives {key} twice. Keep one")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        settings[key] = value[1:-1] if quoted else value
    return settings


def _parse_entry(entry: str, default_slots: int) -> Host:
    user, at, entry = entry.rpartition("@")
    login = _parse_user(user) if at else None
    if _is_ipv6(entry):
        # `::1:2` is a valid address, but is more often meant as `::1` with two slots.
        address, _, last = entry.rpartition(":")
        if last.isdigit() and _is_ipv6(address):
            raise ValueError(f"it is ambiguous. Write [{address}]:{last} or [{entry}]")
        return Host(parse_name(entry), default_slots, user=login)
    match = _ENTRY.fullmatch(entry)
    if match is None:
        raise ValueError("write it as host[:slots[:public]], with an IPv6 address in brackets")
    name, slots, public = match.groups()
    return Host(
        parse_name(name),
        default_slots if slots is None else _parse_number("slots", slots),
        None if public is None else parse_name(public),
        login,
    )


def parse_name(text: str) -> str:
    """Returns the one spelling of a name or address by which repeats are recognised."""
    name = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if _is_ipv6(name):
        return str(ipaddress.IPv6Address(name))
    if re.fullmatch(r"[0-9.]+", name):
        # The resolver would read 10.1 as 10.0.0.1, and 010.0.0.1 as 8.0.0.1.
        try:
            return str(ipaddress.IPv4Address(name))
        except ValueError:
            raise ValueError(f"{_shorten(name)} is not an IPv4 address such as 10.0.0.2") from None
    if not _NAME.fullmatch(name) or ".." in name or max(map(len, name.split("."))) > 63:
        raise ValueError(f"{_shorten(text)} is not a host name or an IP address")
    return name.lower()


def _parse_user(text: str) -> str:
    if not _USER.fullmatch(text):
        raise ValueError(f"{_shorten(text)} is not a user name")
    return text


def _parse_number(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise ValueError(
            f"{what} must be a whole number from 1 to {MAX_SLOTS}, not {_shorten(text)}"
        )
    return int(text)


def _add_host(hosts: dict[str, Host], host: Host) -> None:
    """Adds `host`, or adds its slots to an earlier mention, which keeps its place."""
    if earlier := hosts.get(host.name):
        for field in ("public_address", "user", "ssh_port"):
            old, new = getattr(earlier, field), getattr(host, field)
            if old and new and old != new:
                what = field.replace("_", " ")
                raise ValueError(f"{host.name} is listed with the {what} {old} and with {new}")
            host = replace(host, **{field: old or new})
        host = replace(host, slots=earlier.slots + host.slots)
    hosts[host.name] = host


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[0-9A-Fa-f:.]+(%[\w.-]{1,15})?", text, re.ASCII) is not None
