"""The gossip graphs. Each is a list of offsets: rank r sends to r + offset, modulo n.

With p peers per step, step t uses entries t*p to t*p + p - 1 of the list, going round. Every rank
uses the same offsets, so each receives as many messages as it sends. Every list holds offset 1, so
every graph is connected, for any n.

    n = 8    n_peer_exponential      1 2 4
             directed_exponential    1 7 2 6 4 4
             bipartite_exponential   1 7 3 5 5 3
             directed_linear         1 7 3 5 5 3 7 1
             bipartite_linear        1 7 3 5 5 3 7 1
             ring                    1 7, and does not go round
"""

from collections.abc import Callable, Iterable
from functools import lru_cache

__all__ = ["GRAPHS", "check_graph", "offsets_at"]


def _powers(base: int, n: int) -> list[int]:
    return [base**i for i in range(n.bit_length()) if base**i < n]


def _both_ways(distances: Iterable[int]) -> list[int]:
    return [offset for distance in distances for offset in (distance, -distance)]


GRAPHS: dict[str, Callable[[int, int], list[int]]] = {
    "n_peer_exponential": lambda n, p: [
        j * power for power in _powers(p + 1, n) for j in range(1, p + 1)
    ],
    "directed_exponential": lambda n, p: _both_ways(_powers(2, n)),
    "bipartite_exponential": lambda n, p: _both_ways(power | 1 for power in _powers(2, n)),
    "directed_linear": lambda n, p: _both_ways(range(1, n, 2)),
    # An odd number of ranks has no two sides to keep apart, so all distances are used.
    "bipartite_linear": lambda n, p: _both_ways(range(1, n, 1 if n % 2 else 2)),
    "ring": lambda n, p: [1, -1],
}


def check_graph(graph: object) -> str:
    name = graph.lower().replace("-", "_") if isinstance(graph, str) else None
    if name is None or name not in GRAPHS:
        raise ValueError(f"graph must be one of {', '.join(GRAPHS)}, not {graph!r}")
    return name


def offsets_at(graph: str, n: int, peers: int, step: int, *, symmetric: bool = False) -> list[int]:
    """The step's distinct offsets, from 1 to n - 1. A small job may get fewer than `peers`."""
    peers = min(peers, n - 1)
    if not peers:
        return []
    listed = _offsets(graph, n, peers)
    first = 0 if graph == "ring" else step * peers
    chosen = [listed[(first + j) % len(listed)] for j in range(peers)]
    if symmetric:
        chosen += [n - offset for offset in chosen]
    return list(dict.fromkeys(chosen))


@lru_cache(maxsize=64)
def _offsets(graph: str, n: int, peers: int) -> list[int]:
    return [offset % n for offset in GRAPHS[graph](n, peers) if offset % n]
