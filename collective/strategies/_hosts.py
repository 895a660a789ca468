"""Orders of the ranks that respect their hosts. `hosts[rank]` is the number of a rank's host."""

from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import zip_longest

Hosts = tuple[int, ...]


def number_hosts(labels: Iterable[Hashable]) -> Hosts:
    """Numbers hosts from 0 in order of first appearance, as plan functions expect them."""
    numbers: dict[Hashable, int] = {}
    hosts = tuple(numbers.setdefault(label, len(numbers)) for label in labels)
    if not hosts:
        raise ValueError("hosts is empty. Give the host of every rank, such as (0, 0, 1, 1).")
    return hosts


@lru_cache(maxsize=32)
def ranks_by_host(hosts: Hosts, root: int = 0) -> tuple[tuple[int, ...], ...]:
    """The ranks of each host, its master first.

    A master is its host's lowest rank, except that `root` is the master of its own host. That host
    comes first, and the others follow in cyclic order.
    """
    groups: dict[int, list[int]] = {host: [] for host in hosts}
    groups[hosts[root]].append(root)
    for rank, host in enumerate(hosts):
        if rank != root:
            groups[host].append(rank)
    ordered = [tuple(group) for group in groups.values()]
    first = list(groups).index(hosts[root])
    return (*ordered[first:], *ordered[:first])


@lru_cache(maxsize=32)
def host_by_host(hosts: Hosts, root: int = 0) -> tuple[int, ...]:
    """Every rank, starting at `root`, with each host's ranks next to each other."""
    return tuple(rank for group in ranks_by_host(hosts, root) for rank in group)


@lru_cache(maxsize=32)
def across_hosts(hosts: Hosts) -> tuple[int, ...]:
    """Every rank: the first of each host, then the second of each host, and so on."""
    rows = zip_longest(*ranks_by_host(hosts))
    return tuple(rank for row in rows for rank in row if rank is not None)


def starting_at(order: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Rotates a cyclic order, so that index i is the rank i places after `rank`."""
    position = order.index(rank)
    return order[position:] + order[:position]
