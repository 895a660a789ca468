"""Reads lists of hosts, from a flag or from the hostfile of a launcher or a batch scheduler.

An entry is `name[:slots[:public]]`, where an IPv6 address goes in brackets, and a name may have
Slurm's ranges. A hostfile's line is an entry and then any `key=value` settings, or several entries.
`#` starts a comment.
"""

import ipaddress
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice, product

from kungfu.transport.text import decode_text, remove_invisible_marks

MAX_SLOTS = 65535
MAX_HOSTS = 65535
MAX_HOSTFILE_BYTES = 4 << 20
_MAX_ENTRIES = 1 << 17
_TOO_MANY_HOSTS = f"over {MAX_HOSTS} hosts are listed. List only those that the job uses"

# No leading dash: a host name or a user must never read as an option of ssh.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*")
_PART = r"\[[^\]]*\]|[^:\[\]]*"
_ENTRY = re.compile(rf"({_PART})(?::([^:]*)(?::({_PART}))?)?")
# Brackets that open an entry hold an IPv6 address.
_RANGES = re.compile(r"(?<=[\w.\]-])\[([0-9,-]+)\]")
_WORD = re.compile(r"(?:\[[0-9,-]+\]|[^\s,])++")
_ALIASES = {
    "np": "slots",
    "ncpus": "slots",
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
    text = re.sub(r" : |: (?=\d+ ?(?:,|$))", ":", " ".join(text.split()))
    for entry in _WORD.findall(text):
        try:
            for name in _expand_ranges(entry):
                _add_host(hosts, _parse_entry(name, default_slots=1))
        except ValueError as error:
            raise ValueError(f"bad host {_shorten(entry)}: {error}") from None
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
            f"{path} is over {MAX_HOSTFILE_BYTES >> 20} MiB, too large to be a hostfile. "
            "Give each host one line, like: node1 slots=4"
        )
    hosts: dict[str, Host] = {}
    entries, number = 0, 1
    # Some schedulers repeat a host's line for each core.
    for line, run in groupby(re.split(r"(?<!\r)\r*\n|\r", decode_text(data))):
        repeats = len(list(run))
        try:
            for host in _parse_line(line, slots) if line.strip() else ():
                _add_host(hosts, replace(host, slots=host.slots * repeats))
                if (entries := entries + 1) > _MAX_ENTRIES:
                    raise ValueError(
                        f"the file has over {_MAX_ENTRIES} entries. "
                        "Give each host one line, like: node1 slots=4"
                    )
        except ValueError as error:
            raise ValueError(f"{path}, line {number} ({_shorten(line.strip())}): {error}") from None
        number += repeats
    return list(hosts.values())


def _parse_line(line: str, default_slots: int) -> Iterator[Host]:
    if "\0" in line:
        raise ValueError("it holds zero bytes. Save the file as UTF-8")
    line = unicodedata.normalize("NFKC", line).partition("#")[0]
    line = " ".join(remove_invisible_marks(line).split())
    line = re.sub(r" ?= ?", "=", line)
    line = re.sub(r"(?<!:) ?: ?(?=\d)", ":", line)
    for entry, *settings in _split_hosts(line):
        for name in _expand_ranges(entry):
            yield _parse_host(name, _parse_settings(settings), default_slots)


def _split_hosts(line: str) -> list[list[str]]:
    """The words of each host on a line."""
    words = _WORD.findall(line)
    if "=" in line:
        return [words]
    is_count = [word.isdigit() for word in words]
    if is_count[:3] == [False, True, False]:
        # Grid Engine: host, slots, queue and binding.
        if "@" in words[2] or words[3:] in (["UNDEFINED"], ["<NULL>"]):
            return [words[:2]]
    if is_count == [False, True] * (len(words) // 2):  # LSF's counts.
        return [words[start : start + 2] for start in range(0, len(words), 2)]
    # An address and then its name is a line of /etc/hosts, and not two hosts.
    is_address = [_is_ipv6(word) or not word.strip("0123456789.") for word in words[:2]]
    if any(is_count) or (is_address == [True, False] and "," not in line):
        return [words]
    return [[word] for word in words]


def _expand_ranges(entry: str) -> Iterator[str]:
    """The entries that one such as `gpu[01-03,7]:4` stands for."""
    choices = [[part] for part in _RANGES.split(entry, maxsplit=8)]
    count = 1
    for index in range(1, len(choices), 2):
        choices[index] = list(islice(_numbers(choices[index][0]), MAX_HOSTS + 1))
        if (count := count * len(choices[index])) > MAX_HOSTS:
            raise ValueError(_TOO_MANY_HOSTS)
    return map("".join, product(*choices))


def _numbers(spans: str) -> Iterator[str]:
    for span in spans.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        if match is None or int(match[1]) > int(last := match[2] or match[1]):
            raise ValueError(f"{_shorten(span)} is not a range. Write it like node[01-04,7]")
        yield from (str(n).zfill(len(match[1])) for n in range(int(match[1]), int(last) + 1))


def _parse_host(entry: str, settings: dict[str, str], default_slots: int) -> Host:
    host = _parse_entry(entry, default_slots=0)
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
    return host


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
    elif len(hosts) == MAX_HOSTS:
        raise ValueError(_TOO_MANY_HOSTS)
    hosts[host.name] = host


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def _is_ipv6(text: str) -> bool:
    if text.count(":") < 2:
        return False
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[0-9A-Fa-f:.]+(%[\w.-]{1,15})?", text, re.ASCII) is not None
