"""The named strategies, and how a user's name, tree or function becomes a `Strategy`."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice

from kungfu.collective.strategies import _direct, _halving_doubling, _ring
from kungfu.collective.strategies import _topologies as topologies
from kungfu.collective.strategies._hosts import Hosts
from kungfu.collective.strategies._multi_tree import rotated_all_reduce
from kungfu.collective.strategies._plan import Collective, Plan
from kungfu.collective.strategies._scan import scan_plans
from kungfu.collective.strategies._steps import plans_from_halves
from kungfu.collective.strategies._topologies import Parents
from kungfu.collective.strategies._tree import elementwise_plans, gather_and_scatter_plans
from kungfu.native.formatting import brief

# A plan function that may leave a collective to AUTO, by returning None or NotImplemented.
PartialPlanFunction = Callable[[Collective, Hosts, int, int], Plan | None]

_AUTO_PLANS = (
    elementwise_plans(topologies.chain)
    | plans_from_halves(_ring.reduce_scatter_steps, _ring.all_gather_steps)
    | gather_and_scatter_plans(topologies.binomial_tree)
    | scan_plans(doubling=False)
    | {Collective.ALL_TO_ALL: _direct.all_to_all}
)


@dataclass(frozen=True)
class Strategy:
    """A named set of plan functions, one for each collective."""

    name: str
    # Collectives that are missing here use AUTO's plan.
    functions: Mapping[Collective, PartialPlanFunction] = field(hash=False, repr=False)
    # The only number of ranks that it fits, if there is one.
    size: int | None = None

    def plan(self, collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        _require_tree_size(self.size, len(hosts))
        function = self.functions.get(collective)
        plan = function(collective, hosts, rank, root) if function is not None else None
        if plan is None or plan is NotImplemented:
            return _AUTO_PLANS[collective](collective, hosts, rank, root)
        return plan


StrategyChoice = str | Sequence[int] | PartialPlanFunction | Strategy

_STAR = elementwise_plans(topologies.star) | gather_and_scatter_plans(topologies.star)
_TREE = elementwise_plans(topologies.star_of_stars)
_BINARY_TREE_STAR = elementwise_plans(topologies.binary_tree_of_stars)
_DIRECT = plans_from_halves(_direct.reduce_scatter_steps, _direct.all_gather_steps)
_HALVING = plans_from_halves(_halving_doubling.halving_steps, _halving_doubling.doubling_steps)
_HALVING |= scan_plans(doubling=True)
_PLANS_BY_NAME = {
    "AUTO": _AUTO_PLANS,
    "STAR": _STAR,
    "CLIQUE": _STAR | _DIRECT,
    "RING": _AUTO_PLANS,
    "BINARY_TREE": elementwise_plans(topologies.binary_tree),
    "TREE": _TREE,
    "MULTI_STAR": _TREE | rotated_all_reduce(topologies.star_shape),
    "BINARY_TREE_STAR": _BINARY_TREE_STAR,
    "MULTI_BINARY_TREE_STAR": _BINARY_TREE_STAR | rotated_all_reduce(topologies.binary_shape),
    "HALVING_DOUBLING": elementwise_plans(topologies.binomial_tree) | _HALVING,
}
_NAMED = {name: Strategy(name, plans) for name, plans in _PLANS_BY_NAME.items()}
STRATEGY_NAMES = tuple(_NAMED)

# What AUTO runs among a few hosts, where the ring's hops would take longer than its bytes.
auto_direct = Strategy("AUTO (direct)", {Collective.ALL_REDUCE: _ring.all_reduce_in_two_hops})
# What AUTO runs on data too small to pay for the ring's O(n) hops.
auto_medium = Strategy(
    "AUTO (medium)", elementwise_plans(topologies.binary_tree_of_binomial_trees) | _HALVING
)
# What a compressed call runs under every strategy, since a ring or tree would round at each hop.
compressed = Strategy("compressed", {Collective.ALL_REDUCE: _direct.compressed_all_reduce})


def resolve_strategy(choice: StrategyChoice, size: int) -> Strategy:
    """The strategy that a name, a list of parents or a plan function means for `size` ranks."""
    if isinstance(choice, Strategy):
        _require_tree_size(choice.size, size)
        return choice
    if isinstance(choice, str):
        named = _NAMED.get(choice.strip().upper().replace("-", "_"))
        if named is None:
            raise ValueError(
                f"Unknown strategy {brief(choice)}. Choose one of {', '.join(STRATEGY_NAMES)}."
            )
        return named
    if callable(choice):
        return Strategy(f"function {_name_of(choice)}", dict.fromkeys(Collective, choice))
    if isinstance(choice, Iterable) and not isinstance(choice, bytes | bytearray | Mapping | Set):
        return _tree_strategy(_read_parents(choice, size))
    raise TypeError(
        "A strategy is a name, a list with the parent of every rank, or a plan function, "
        f"not {type(choice).__name__}."
    )


def _name_of(function: object) -> str:
    # Ranks compare names, so this holds no address, and no module: `__main__` has many spellings.
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)


@lru_cache(maxsize=32)
def _tree_strategy(parents: Parents) -> Strategy:
    top = next(rank for rank, parent in enumerate(parents) if rank == parent)
    functions = elementwise_plans(lambda hosts, root: topologies.rerooted(parents, root), top)
    return Strategy(f"tree {list(parents)}", functions, len(parents))


def _require_tree_size(tree_size: int | None, size: int) -> None:
    if tree_size not in (None, size):
        raise ValueError(
            f"The tree has length {tree_size}, but the group has size {size}. "
            "Give one parent for every rank."
        )


def _read_parents(entries: Iterable[int], size: int) -> Parents:
    parents = []
    for rank, entry in enumerate(islice(entries, size + 1)):
        try:
            parents.append(operator.index(entry))
        except TypeError:
            raise TypeError(
                f"The tree gives rank {rank} the parent {brief(entry)}. Parents must be integers."
            ) from None
    _require_tree_size(len(entries) if isinstance(entries, Sized) else len(parents), size)
    for rank, parent in enumerate(parents):
        if not 0 <= parent < size:
            raise ValueError(
                f"The tree gives rank {rank} the parent {parent}, but ranks run from 0 to "
                f"{size - 1}. The root is its own parent."
            )
    roots = [rank for rank, parent in enumerate(parents) if rank == parent]
    if len(roots) != 1:
        found = f"both rank {roots[0]} and rank {roots[1]} are" if roots else "no rank is"
        raise ValueError(f"A tree has exactly one root, which is its own parent, but {found}.")
    reach_root = set(roots)
    for rank in range(size):
        path = set()
        while rank not in reach_root:
            if rank in path:
                raise ValueError(
                    f"The tree has a cycle through rank {rank}. "
                    f"Following parents from any rank must lead to the root, rank {roots[0]}."
                )
            path.add(rank)
            rank = parents[rank]
        reach_root |= path
    return tuple(parents)
