"""Chooses the address to listen at: by a setting, a route or an interface, never by our name."""

from collections.abc import Iterable

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment._variables import Environ, read_text
from kungfu.cluster.stores._url import StoreUrl
from kungfu.transport import addresses, split_address
from kungfu.transport.interfaces import interface_addresses, outward_interfaces


def own_address(
    environ: Environ, url: StoreUrl | None, one_host: bool, family: int
) -> tuple[str, int]:
    text = read_text(environ, "KUNGFU_SELF_SPEC")
    if text is None:
        return _choose_host(environ, url, one_host, family), 0
    try:
        return split_address(text)
    except ValueError:
        raise ConfigurationError(
            f"KUNGFU_SELF_SPEC is {text!r}, but must look like 10.0.0.1:10000 or [fd00::1]:10000."
        ) from None


def _choose_host(environ: Environ, url: StoreUrl | None, one_host: bool, family: int) -> str:
    if host := read_text(environ, "KUNGFU_HOST"):
        return _check_own_host(host.strip("[]"), family)
    if interface := read_text(environ, "KUNGFU_NIC"):
        usable = interface_addresses(family)
        if interface not in usable:
            raise ConfigurationError(
                f"KUNGFU_NIC is {interface!r}, but the interfaces that are up and have an "
                f"address are {', '.join(usable) or 'none'}."
            )
        return usable[interface]
    if url is None or one_host or url.scheme == "unix":
        return addresses.loopback(family)
    if addresses.is_loopback(url.host):
        return addresses.loopback(family or addresses.family_of(url.host))
    # In Kubernetes, the name appears only once its pod is up. Joining retries, and reports.
    found = addresses.try_resolve(url.host, family) if url.host else []
    # A name that means loopback here is this machine's own, and says nothing of its address.
    remote = [address for address in found if not addresses.is_loopback(address)]
    return address_towards(remote) or outward_address(family)


def _check_own_host(host: str, family: int) -> str:
    try:
        found = addresses.resolve(host, family)
    except OSError as error:
        raise ConfigurationError(f"KUNGFU_HOST is {host!r}: {error.strerror}.") from error
    for address in found:
        if addresses.is_local(address):
            return address
    raise ConfigurationError(
        f"KUNGFU_HOST is {host!r}, which is not an address of this machine. To give all hosts "
        "the same setting, name the interface in KUNGFU_NIC."
    )


def address_towards(destinations: Iterable[str]) -> str | None:
    """The local address from which the first routable destination would be reached."""
    return next(filter(None, map(addresses.source_address, destinations)), None)


def outward_address(family: int) -> str:
    """The address that other hosts most likely reach, for when there is no peer to route to."""
    found = outward_interfaces(family)
    if len(found) > 1:
        choices = ", ".join(f"{name} ({address})" for name, address in found.items())
        raise ConfigurationError(
            f"Cannot tell which of {choices} the other hosts reach. "
            "Set KUNGFU_NIC to the interface, or KUNGFU_HOST to the address."
        )
    return next(iter(found.values()), addresses.loopback(family))
