"""What addresses a name has, and which of them belong to this machine."""

import contextlib
import fcntl
import ipaddress
import socket

_SIOCGIFADDR = 0x8915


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


def interface_addresses() -> dict[str, list[str]]:
    """Each interface's first IPv4 address, then its IPv6 addresses that are not link-local."""
    interfaces: dict[str, list[str]] = {name: [] for _, name in socket.if_nameindex()}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for name, addresses in interfaces.items():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                addresses.append(socket.inet_ntoa(answer[20:24]))
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for row in map(str.split, table):
            address = ipaddress.IPv6Address(int(row[0], 16))
            if not address.is_link_local:
                interfaces.setdefault(row[-1], []).append(str(address))
    return interfaces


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
