"""Prices real plans with a latency-bandwidth model, for clusters that are not at hand.

A *hop* is one block going from one rank to another. It is *remote* between hosts and *local* within
one. A *link* is one direction of a host's network interface, shared by all of its ranks, or one
direction of a rank's local traffic. Blocks are cut into segments, and

    time = the latencies on the critical path
         + the first segment: along that path or through the busiest link, whichever is slower
         + all other segments through the busiest link.

Arithmetic, overhead per message, congestion in switches and float32 partial sums are not priced.
"""

import math
import random
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple

from kungfu.collective import Action, Buffer, Collective, Plan
from kungfu.collective.checker import execution_order, validate_plan
from kungfu.collective.strategies import Strategy, StrategyChoice, number_hosts, resolve_strategy

__all__ = ["predict_seconds"]


# Every block counts towards a link's load, but following millions of steps in order would take a
# minute. Past these limits the critical path is that of a fixed sample of the blocks.
_MOST_FOLLOWED_BLOCKS = 4096
_MOST_FOLLOWED_STEPS = 50_000

# The (remote hops, local hops) of each path that is the slowest on some network.
_Paths = tuple[tuple[int, int], ...]
_NO_HOPS: _Paths = ((0, 0),)


class _Profile(NamedTuple):
    """All that the price needs to know of a plan. It depends on neither sizes nor speeds."""

    blocks: int
    paths: _Paths
    remote_load: int  # blocks through the busiest link of each kind
    local_load: int


def predict_seconds(
    strategy: StrategyChoice,
    collective: Collective | str,
    hosts: Iterable[Hashable],
    nbytes: int,
    *,
    latency: float,
    bandwidth: float,
    local_latency: float,
    local_bandwidth: float,
    segment: int = 256 * 1024,
) -> float:
    """The time of one call rooted at rank 0. Speeds are in seconds and in bytes per second.

    `nbytes` is the largest buffer of any rank: all `size` blocks for the gathers and the scatters,
    and one rank's input for all_to_all.
    """
    amounts = {"nbytes": nbytes, "latency": latency, "local_latency": local_latency}
    for name, amount in amounts.items():
        if not 0 <= amount < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, not {amount!r}.")
    divisors = {"bandwidth": bandwidth, "local_bandwidth": local_bandwidth, "segment": segment}
    for name, divisor in divisors.items():
        if not divisor > 0:
            raise ValueError(f"{name} must be more than 0, not {divisor!r}.")
    collective = Collective(collective)
    layout = number_hosts(hosts)
    profile = _profile(resolve_strategy(strategy, len(layout)), collective, layout)

    block = nbytes / (len(layout) if collective == Collective.ALL_TO_ALL else profile.blocks)
    first = min(block, segment)
    busiest_link = max(profile.remote_load / bandwidth, profile.local_load / local_bandwidth)
    first_segment = max(
        remote * latency
        + local * local_latency
        + first * max(remote / bandwidth + local / local_bandwidth, busiest_link)
        for remote, local in profile.paths
    )
    return first_segment + (block - first) * busiest_link


@lru_cache(maxsize=256)
def _profile(strategy: Strategy, collective: Collective, hosts: tuple[int, ...]) -> _Profile:
    size = len(hosts)
    first_plan = strategy.plan(collective, hosts, 0, 0)
    validate_plan(collective, first_plan, size, 0, 0)
    blocks = first_plan.blocks
    sample = random.Random(0).sample(range(blocks), min(blocks, _MOST_FOLLOWED_BLOCKS))
    followed = set(sample)
    followed_plans: list[Plan] = []
    followed_steps = 0
    host_out, host_in, local_out, local_in = ([0] * size for _ in range(4))
    send = Action.SEND

    for rank, host in enumerate(hosts):
        plan = strategy.plan(collective, hosts, rank, 0)
        followed_plans.append(_only(followed, plan))
        validate_plan(collective, followed_plans[-1], size, rank, 0)
        followed_steps += len(followed_plans[-1].steps)
        while followed_steps > _MOST_FOLLOWED_STEPS and len(followed) > 1:
            followed = set(sample[: len(followed) // 2])
            followed_plans = [_only(followed, earlier) for earlier in followed_plans]
            followed_steps = sum(len(earlier.steps) for earlier in followed_plans)

        sent = Counter([step.peer for step in plan.steps if step.action is send])
        for peer, count in sent.items():
            assert peer is not None
            if hosts[peer] == host:
                local_out[rank] += count
                local_in[peer] += count
            else:
                host_out[host] += count
                host_in[hosts[peer]] += count

    paths = _critical_paths(collective, followed_plans, hosts)
    return _Profile(blocks, paths, max(host_out + host_in), max(local_out + local_in))


def _only(blocks: set[int], plan: Plan) -> Plan:
    return Plan(plan.blocks, tuple([step for step in plan.steps if step.block in blocks]))


def _critical_paths(collective: Collective, plans: list[Plan], hosts: tuple[int, ...]) -> _Paths:
    reached: dict[tuple[int, int, Buffer | None], _Paths] = {}
    finished = set(_NO_HOPS)
    for rank, _, step in execution_order(collective, plans):
        paths = reached.get((rank, step.block, step.source), _NO_HOPS)
        if step.peer is not None:
            is_local = hosts[step.peer] == hosts[rank]
            before = reached.get((step.peer, step.block, step.wire), _NO_HOPS)
            arriving = [(remote + (not is_local), local + is_local) for remote, local in before]
            paths = _longest([*paths, *arriving])
        reached[rank, step.block, step.target] = paths
        finished.update(paths)
    return _longest(finished)


def _longest(paths: Iterable[tuple[int, int]]) -> _Paths:
    """Drops each path that another equals or exceeds in both kinds of hop."""
    kept: list[tuple[int, int]] = []
    for remote, local in sorted(paths, reverse=True):
        if not kept or local > kept[-1][1]:
            kept.append((remote, local))
    return tuple(kept)
