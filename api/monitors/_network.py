"""Measures the links from this rank to the others."""

import math
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kungfu._core import Group, check_group, core_of, resolve_group, session_of
from kungfu.collective import CollectiveTimeoutError
from kungfu.collective.arguments import check_count
from kungfu.transport.routing import stats_of

Row = NDArray[np.float64]

_last_counts: WeakKeyDictionary[Group, tuple[float, Row]] = WeakKeyDictionary()


def peer_latencies(*, pings: int = 3, timeout: float = 5.0, group: Group | None = None) -> Row:
    """The seconds of the fastest round trip to each rank. The others need not call it.

    It is 0 for this rank, and infinite for one that does not answer within `timeout`.
    """
    pings, group = check_count(pings, "pings"), resolve_group(check_group(group))
    latencies = np.zeros(group.size())
    # Each rank starts with its neighbour, so that all of them do not ping rank 0 at once.
    for offset in range(1, group.size()):
        peer = (group.rank() + offset) % group.size()
        try:
            latencies[peer] = min(group.ping(peer, timeout=timeout) for _ in range(pings))
        except CollectiveTimeoutError:
            latencies[peer] = math.inf
    return latencies


def minimum_spanning_tree(
    costs: ArrayLike | None = None, *, group: Group | None = None
) -> list[int]:
    """The cheapest tree, as the list of parents that `set_strategy` takes. Rank 0 is its root.

    Every rank calls it with its cost of reaching each rank. By default that is `peer_latencies()`.
    """
    group = resolve_group(check_group(group))
    if costs is None:
        group.barrier()  # A rank that is still computing is slow to answer.
        costs = peer_latencies(group=group)
    row = np.asarray(costs, np.float64)
    if row.shape != (group.size(),) or np.isnan(row).any():
        raise ValueError(f"costs must hold a number for each of {group.size()} ranks, not {costs}")
    return _spanning_tree(group.all_gather(row))


def _spanning_tree(costs: NDArray[Any]) -> list[int]:
    """Prim's algorithm, on the mean of each link's two directions."""
    costs = (costs + costs.T) / 2
    parents, cheapest = np.zeros(len(costs), int), costs[0].copy()
    outside = np.arange(1, len(costs))
    while outside.size:
        nearest = outside[cheapest[outside].argmin()]
        outside = outside[outside != nearest]
        closer = outside[costs[nearest, outside] < cheapest[outside]]
        parents[closer], cheapest[closer] = nearest, costs[nearest, closer]
    return [int(parent) for parent in parents]


def egress_rates(*, group: Group | None = None) -> Row:
    """The bytes per second sent to each rank since the last call, or at first since joining.

    What collectives move through a host's common memory goes to no one rank, and is left out.
    """
    group = resolve_group(check_group(group))
    core = core_of(group)

    async def count() -> tuple[Row, float, float]:
        stats = stats_of(core.router)
        sent = [stats.traffic.get(address, (0, 0))[0] for address in core.addresses]
        return np.array(sent, np.float64), stats.started_at, monotonic()

    counts, joined, now = session_of(group).run(core, count())
    then, earlier = _last_counts.get(group, (joined, 0 * counts))
    _last_counts[group] = now, counts
    return (counts - earlier) / (now - then)
