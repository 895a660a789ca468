"""Addresses are "host:port" strings, with an IPv6 host in brackets."""

import asyncio
import contextlib
import hashlib
import socket
import threading
from typing import Any

# A family, and what connect(2) or bind(2) takes.
Endpoint = tuple[int, Any]

_LONGEST_HOST = 255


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
    if not host_is_valid or not port_is_valid or any(mark in host for mark in forbidden):
        raise ValueError(
            f'{address[:300]!r} is not an address. Write "host:port", or "[::1]:port" for IPv6, '
            "with a port up to 65535."
        )
    return host, int(port)


def host_of(address: str) -> str:
    """Two routers are on one host exactly when this is equal for their addresses."""
    host = split_address(address)[0]
    if ":" in host:
        with contextlib.suppress(OSError):
            return socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, host))
    # What follows "%" names an interface, and there case matters.
    return host if "%" in host else host.lower()


def normalise(address: str) -> str:
    return join_address(host_of(address), split_address(address)[1])


def local_endpoint(address: str) -> Endpoint:
    """The router's Unix socket. An abstract name leaves no file behind."""
    name = address.encode()
    if len(name) > 96:
        name = hashlib.sha256(name).hexdigest().encode()
    return socket.AF_UNIX, b"\0kungfu/" + name


async def resolve(address: str, family: int) -> list[Endpoint]:
    """Every TCP endpoint of `address`, in the resolver's order. Raises OSError."""
    host, port = split_address(address)
    for numeric_family in (socket.AF_INET, socket.AF_INET6):
        try:
            socket.inet_pton(numeric_family, host)
        except OSError:
            continue
        if family not in (socket.AF_UNSPEC, numeric_family):
            raise ValueError(f"{address} is not of the family {socket.AddressFamily(family).name}")
        return [(numeric_family, (host, port))]
    return await _resolve_on_a_thread(host, port, family)


async def _resolve_on_a_thread(host: str, port: int, family: int) -> list[Endpoint]:
    # The loop's own resolver keeps a pool of threads, which would outlive the router.
    loop = asyncio.get_running_loop()
    finished = asyncio.Event()
    found: list[Endpoint] = []
    failures: list[OSError] = []

    def look_up() -> None:
        try:
            entries = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
            found.extend(dict.fromkeys((entry[0], entry[4]) for entry in entries))
        except (OSError, UnicodeError) as error:
            failures.append(socket.gaierror(f"the name {host} does not resolve ({error})"))
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

    thread = threading.Thread(target=look_up, name="kungfu-resolver", daemon=True)
    thread.start()
    await finished.wait()
    thread.join()
    if not found:
        raise failures[0] if failures else socket.gaierror(f"the name {host} has no address")
    return found
