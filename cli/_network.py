"""What addresses a name has, and which of them belong to this machine."""

import contextlib
import ipaddress
import socket


def resolve(name: str, family: int) -> list[str]:
    """Returns the addresses in the resolver's order, and none for an unknown name."""
    with contextlib.suppress(ValueError):
        version = ipaddress.ip_address(name).version
        return [name] if family in (socket.AF_UNSPEC, _family(version)) else []
    try:
        found = socket.getaddrinfo(name, None, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_local(address: str) -> bool:
    # Binding alone proves nothing where `ip_nonlocal_bind` is on, so also ask for the route.
    with contextlib.suppress(OSError), _datagram_socket(address) as probe:
        probe.bind(_socket_address(address, 0))
        return is_loopback(address) or source_address(address) == address.partition("%")[0]
    return False


def source_address(destination: str) -> str | None:
    """Returns our address on the route to `destination`. It sends nothing."""
    with contextlib.suppress(OSError), _datagram_socket(destination) as probe:
        probe.connect(_socket_address(destination, 9))
        return str(probe.getsockname()[0]).partition("%")[0]
    return None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _family(version: int) -> int:
    return socket.AF_INET6 if version == 6 else socket.AF_INET


def _datagram_socket(address: str) -> socket.socket:
    return socket.socket(_family(6 if ":" in address else 4), socket.SOCK_DGRAM)


def _socket_address(address: str, port: int) -> tuple[object, ...]:
    if "%" not in address:
        return address, port
    return socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0][4]
