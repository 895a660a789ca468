"""Host lists: `name[:slots[:public]],...`, where an IPv6 address goes in brackets."""

import ipaddress
import re
from dataclasses import dataclass, replace

MAX_SLOTS = 65535

# No leading dash: a host name or a user must never read as an option of ssh.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]*")
_PART = r"\[[^\]]*\]|[^:\[\]]*"
_ENTRY = re.compile(rf"({_PART})(?::([^:]*)(?::({_PART}))?)?")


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
            host = parse_entry(entry)
        except ValueError as error:
            raise ValueError(f"bad host {shorten(entry)}: {error}") from None
        add_host(hosts, host)
    if not hosts:
        raise ValueError("the host list is empty. Write it like node1:4,node2:4")
    return list(hosts.values())


def parse_entry(entry: str) -> Host:
    user, at, entry = entry.rpartition("@")
    login = parse_user(user) if at else None
    if _is_ipv6(entry):
        # `::1:2` is a valid address, but is more often meant as `::1` with two slots.
        address, _, last = entry.rpartition(":")
        if last.isdigit() and _is_ipv6(address):
            raise ValueError(f"it is ambiguous. Write [{address}]:{last} or [{entry}]")
        return Host(parse_name(entry), user=login)
    match = _ENTRY.fullmatch(entry)
    if match is None:
        raise ValueError("write it as host[:slots[:public]], with an IPv6 address in brackets")
    name, slots, public = match.groups()
    return Host(
        parse_name(name),
        1 if slots is None else parse_number("slots", slots),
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
            raise ValueError(f"{shorten(name)} is not an IPv4 address such as 10.0.0.2") from None
    if not _NAME.fullmatch(name) or ".." in name or max(map(len, name.split("."))) > 63:
        raise ValueError(f"{shorten(text)} is not a host name or an IP address")
    return name.lower()


def parse_user(text: str) -> str:
    if not _USER.fullmatch(text):
        raise ValueError(f"{shorten(text)} is not a user name")
    return text


def parse_number(what: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise ValueError(
            f"{what} must be a whole number from 1 to {MAX_SLOTS}, not {shorten(text)}"
        )
    return int(text)


def add_host(hosts: dict[str, Host], host: Host) -> None:
    """Adds `host`, or adds its slots to an earlier mention, which keeps its place."""
    earlier = hosts.get(host.name)
    if earlier is not None:
        for field in ("public_address", "user", "ssh_port"):
            old, new = getattr(earlier, field), getattr(host, field)
            if old and new and old != new:
                what = field.replace("_", " ")
                raise ValueError(f"{host.name} is listed with the {what} {old} and with {new}")
            host = replace(host, **{field: old or new})
        host = replace(host, slots=earlier.slots + host.slots)
    hosts[host.name] = host


def shorten(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return re.fullmatch(r"[0-9A-Fa-f:.]+(%[\w.-]{1,15})?", text, re.ASCII) is not None
