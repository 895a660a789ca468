"""The socket addresses at which a router is reached: one Unix socket, and TCP."""

import asyncio
import contextlib
import hashlib
import socket
import threading

from kungfu.transport.addresses import SocketAddress, family_of, is_numeric, look_up, split_address


def unix_endpoint(address: str) -> SocketAddress:
    """The router's Unix socket. An abstract name leaves no file behind."""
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
