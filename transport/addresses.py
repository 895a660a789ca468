"""Spells, resolves and classifies addresses.

An *address* is "host:port", with an IPv6 host in brackets. A *host* is a name or an IP address.
"""

import asyncio
import contextlib
import hashlib
import ipaddress
import socket
import threading
from typing import Any

__all__ = [
    "family_of",
    "is_local",
    "is_loopback",
    "loopback",
    "resolve",
    "source_address",
    "try_resolve",
    "unix_endpoint",
]

# A family, and what connect(2) or bind(2) takes.
SocketAddress = tuple[int, Any]

_LONGEST_HOST = 255
# Connecting a datagram socket to any port consults the routing table, and sends nothing.
_ANY_PORT = 9


def join_address(host: str, port: int) -> str:
    host = host.removeprefix("[").removesuffix("]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Returns the host, without brackets, and the port."""
    if not isinstance(address, str):
        raise TypeError(f'an address is a string such as "10.0.0.1:7000", not {address!r}')
    host, _, port = address.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host, forbidden = host[1:-1], "[]/ "
    else:
        forbidden = "[]/ :"
    host_is_valid = 0 < len(host) <= _LONGEST_HOST and host.isprintable()
    port_is_valid = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535
    if not host_is_valid or not port_is_valid or not set(host).isdisjoint(forbidden):
        raise ValueError(
            f'{address[:300]!r} is not an address. Write "host:port", or "[::1]:port" for IPv6, '
            "with a port up to 65535."
        )
    return host, int(port)


def host_of(address: str) -> str:
    """The host in its canonical spelling. Routers share a host exactly when this is equal."""
    host = split_address(address)[0]
    if ":" in host:
        with contextlib.suppress(OSError):
            return socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, host))
    # What follows "%" names an interface, and there case matters.
    return host if "%" in host else host.lower()


def normalise(address: str) -> str:
    return join_address(host_of(address), split_address(address)[1])


def advertised(address: str, advertise: str | None, port: int) -> str:
    """The address that peers dial. With no port or 0, `advertise` means the one that was bound."""
    if advertise is None:
        return join_address(host_of(address), port)
    if not isinstance(advertise, str):
        raise TypeError(f'advertise= is a string such as "10.0.0.1:7000", not {advertise!r}')
    if advertise.endswith("]") or (advertise.count(":") != 1 and "]" not in advertise):
        advertise = join_address(advertise, 0)
    host, public_port = split_address(advertise)
    return normalise(join_address(host, public_port or port))


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def loopback(family: int) -> str:
    return "::1" if family == socket.AF_INET6 else "127.0.0.1"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Whether `host` means "this machine" to whoever reads it. No name is looked up."""
    if is_numeric(host):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def look_up(host: str, port: int, family: int) -> list[SocketAddress]:
    """Asks the system's resolver, which may block. Raises `OSError` for an unknown name."""
    try:
        entries = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, "Not a valid host name") from error
    return list(dict.fromkeys((entry[0], entry[4]) for entry in entries))


def resolve(host: str, family: int = socket.AF_UNSPEC) -> list[str]:
    """Every IP address of `host`, in the resolver's order. Raises `OSError` if it has none."""
    if not is_numeric(host):
        return [where[0] for _, where in look_up(host, 0, family)]
    if family not in (socket.AF_UNSPEC, family_of(host)):
        raise socket.gaierror(socket.EAI_FAMILY, "Address family for hostname not supported")
    return [host]


def try_resolve(host: str, family: int = socket.AF_UNSPEC) -> list[str]:
    """Like `resolve`, but an unknown name has no addresses."""
    try:
        return resolve(host, family)
    except OSError:
        return []


def is_local(ip: str) -> bool:
    """Whether `ip` belongs to an interface of this machine."""
    # Binding proves nothing where `ip_nonlocal_bind` is on. IPv4 then still refuses to send from
    # a foreign address. IPv6 does not, but prefers an address as the source of a route to itself.
    with contextlib.suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.bind(_with_scope(ip, 0))
        probe.connect(_with_scope(ip, _ANY_PORT))
        source = source_address(ip) if ":" in ip else probe.getsockname()[0]
        return source == ip.partition("%")[0]
    return False


def source_address(ip: str) -> str | None:
    """This machine's address on the route to `ip`, or None if there is no route."""
    with contextlib.suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.connect(_with_scope(ip, _ANY_PORT))
        return str(probe.getsockname()[0]).partition("%")[0]
    return None


def _with_scope(ip: str, port: int) -> Any:
    """The socket address of `ip`, with the interface of "fe80::1%eth0" turned into its number."""
    return look_up(ip, port, socket.AF_INET6)[0][1] if "%" in ip else (ip, port)


def unix_endpoint(address: str) -> SocketAddress:
    """The Unix socket of the router at `address`. An abstract name leaves no file behind."""
    name = address.encode()
    if len(name) > 96:
        name = hashlib.sha256(name).hexdigest().encode()
    return socket.AF_UNIX, b"\0kungfu/" + name


async def tcp_endpoints(address: str, family: int) -> list[SocketAddress]:
    """Every TCP endpoint of `address`, in the resolver's order. Raises OSError."""
    host, port = split_address(address)
    if "%" in host or not is_numeric(host):
        return await _look_up_on_a_thread(host, port, family)
    if family not in (socket.AF_UNSPEC, family_of(host)):
        raise ValueError(f"{address} is not of the family {socket.AddressFamily(family).name}")
    return [(family_of(host), (host, port))]


async def _look_up_on_a_thread(host: str, port: int, family: int) -> list[SocketAddress]:
    # The loop's own resolver keeps a pool of threads, which would outlive the router.
    loop = asyncio.get_running_loop()
    finished = asyncio.Event()
    found: list[SocketAddress] = []
    failures: list[OSError] = []

    def run() -> None:
        try:
            found.extend(look_up(host, port, family))
        except OSError as error:
            failures.append(socket.gaierror(f"the name {host} does not resolve ({error})"))
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

    thread = threading.Thread(target=run, name="kungfu-resolver", daemon=True)
    thread.start()
    await finished.wait()
    thread.join()
    if not found:
        raise failures[0] if failures else socket.gaierror(f"the name {host} has no address")
    return found
