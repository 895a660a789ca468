"""Prices real calls with a latency-bandwidth model, for clusters that are not at hand.

A *hop* is one block going from one rank to another. It is *remote* between hosts and *local* within
one. A *link* is one direction of a host's network interface, shared by all of its ranks, or one
direction of a rank's local traffic. Blocks are cut into segments, and a plan takes

      the latencies on the critical path
    + an overhead for each remote peer of the rank that has the most
    + the first segment: along that path or through the busiest link, whichever is slower
    + all other segments through the busiest link.

A call takes a round of ballots, and then the stages of each tile. Arithmetic, congestion in
switches and float32 partial sums are not priced.
"""

import random
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import NamedTuple

from kungfu.collective import Action, Buffer, Collective, Plan, Tuning
from kungfu.collective.checker import execution_order, validate_plan
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Signature
from kungfu.collective.programs import Choice, Extent, Scheme, choose
from kungfu.collective.strategies import Strategy, StrategyChoice, number_hosts, resolve_strategy
from kungfu.native import lib

__all__ = ["Network", "predict_call", "predict_plan"]


# Every block counts towards a link's load, but following millions of steps in order would take a
# minute. Past these limits the critical path is that of a fixed sample of the blocks.
_MOST_FOLLOWED_BLOCKS = 4096
_MOST_FOLLOWED_STEPS = 50_000

# The (remote hops, local hops) of each path that is the slowest on some network.
_Paths = tuple[tuple[int, int], ...]
_NO_HOPS: _Paths = ((0, 0),)
_READING_ONE_FRAME = Collective.BROADCAST, Collective.SCATTER, Collective.REDUCE_SCATTER


class Network(NamedTuple):
    """In seconds, and in bytes per second."""

    latency: float
    bandwidth: float
    local_latency: float
    local_bandwidth: float
    overhead: float


class _Profile(NamedTuple):
    """All that the price needs to know of a plan. It depends on neither sizes nor speeds."""

    blocks: int
    paths: _Paths
    remote_load: int  # blocks through the busiest link of each kind
    local_load: int
    remote_peers: int  # the most that any rank has


def predict_call(
    signature: Signature,
    hosts: Iterable[Hashable],
    network: Network,
    strategy: StrategyChoice = "AUTO",
    tuning: Tuning | None = None,
) -> float:
    """The seconds that a call takes, run as the compiler would have it."""
    numbers = number_hosts(hosts)
    round_trip = 2 * network.latency if max(numbers) else 0
    layout = RankLayout(numbers, 0, has_boards=True, is_oversubscribed=False, round_trip=round_trip)
    extent, chosen = Extent(signature, layout.size, 0), resolve_strategy(strategy, layout.size)
    may_compress = signature.compression is not None
    choice = choose(extent, layout, chosen, tuning or Tuning(), may_compress=may_compress)
    nbytes = extent.total * extent.unit_bytes
    if choice.scheme is Scheme.INLINE:
        return _round_seconds(layout, network, nbytes, extent.collective)
    full, rest = divmod(extent.longest, units := choice.tile * choice.tiles_at_once)
    lengths = Counter({units: full}) + Counter({rest: int(rest > 0)})
    tiles = [
        (count, *_tile_seconds(extent, layout, choice, network, nbytes * length / extent.longest))
        for length, count in lengths.items()
    ]
    on_boards = sum(count * local for count, local, _ in tiles)
    in_plans = sum(count * plan for count, _, plan in tiles)
    seconds = _round_seconds(layout, network, 0, extent.collective)
    if choice.overlaps:  # The slower of the two hides all but one tile of the other.
        return seconds + max(on_boards + tiles[0][2], in_plans + (tiles[0][1] + tiles[-1][1]) / 2)
    return seconds + on_boards + in_plans


def _round_seconds(
    layout: RankLayout, network: Network, frame_bytes: int, collective: Collective
) -> float:
    """Ballots are gathered on each board, merged among hosts, and spread on each board."""
    hosts, others = len(layout.boards), layout.most_members - 1
    hops = hosts.bit_length() - 1 + (2 if hosts & (hosts - 1) else 0)
    seconds = hops * (network.latency + network.overhead + frame_bytes / network.bandwidth)
    if others:
        frames = 1 if collective in _READING_ONE_FRAME else others
        seconds += network.local_latency + frames * frame_bytes / network.local_bandwidth
    if others and hops:
        seconds += network.local_latency + frame_bytes / network.local_bandwidth
    return seconds


def _tile_seconds(
    extent: Extent, layout: RankLayout, choice: Choice, network: Network, nbytes: float
) -> tuple[float, float]:
    """The time of a tile's exchanges on the boards, and that of its plan."""
    collective, members = extent.collective, layout.most_members
    sent = nbytes
    if choice.is_compressed:
        packed = lib.kf_packed_bytes(lib.kf_partial_type(extent.type), lib.KF_INT8_BLOCK)
        sent *= packed / lib.KF_INT8_BLOCK / extent.unit_bytes

    def on_board(collective: Collective) -> float:
        steps = 2 if collective in (Collective.ALL_REDUCE, Collective.REDUCE) else 1
        share = 1 if collective == Collective.BROADCAST else (members - 1) / members
        return steps * (network.local_latency + share * nbytes / network.local_bandwidth)

    def among_hosts(streams: int) -> float:
        shared = network._replace(bandwidth=network.bandwidth / streams)
        hosts = range(len(layout.boards))
        return predict_plan(choice.strategy, collective, hosts, sent / streams, shared)

    match choice.scheme:
        case Scheme.BOARD:
            return on_board(collective), 0
        case Scheme.SLICED:
            return on_board(collective), among_hosts(members)
        case Scheme.LEADERS:
            before = on_board(Collective.REDUCE) * collective.is_reducing
            after = on_board(Collective.BROADCAST) * (collective != Collective.REDUCE)
            return before + after, among_hosts(1)
    return 0, predict_plan(choice.strategy, collective, layout.hosts, sent, network)


def predict_plan(
    strategy: StrategyChoice,
    collective: Collective | str,
    hosts: Iterable[Hashable],
    nbytes: float,
    network: Network,
    segment: int = 256 * 1024,
) -> float:
    """The seconds of one pass of a plan, rooted at rank 0.

    `nbytes` is the largest buffer of any rank: all `size` blocks for the gathers and the scatters,
    and one rank's input for all_to_all.
    """
    latency, bandwidth, local_latency, local_bandwidth, overhead = network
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
    return profile.remote_peers * overhead + first_segment + (block - first) * busiest_link


@lru_cache(maxsize=256)
def _profile(strategy: Strategy, collective: Collective, hosts: tuple[int, ...]) -> _Profile:
    size = len(hosts)
    first_plan = strategy.plan(collective, hosts, 0, 0)
    validate_plan(collective, first_plan, size, 0, 0)
    blocks = first_plan.blocks
    sample = random.Random(0).sample(range(blocks), min(blocks, _MOST_FOLLOWED_BLOCKS))
    followed = set(sample)
    followed_plans: list[Plan] = []
    followed_steps = remote_peers = 0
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
        peers = {step.peer for step in plan.steps if step.peer is not None}
        remote_peers = max(remote_peers, sum(hosts[peer] != host for peer in peers))
        for peer, count in sent.items():
            assert peer is not None
            if hosts[peer] == host:
                local_out[rank] += count
                local_in[peer] += count
            else:
                host_out[host] += count
                host_in[hosts[peer]] += count

    paths = _critical_paths(collective, followed_plans, hosts)
    loads = max(host_out + host_in), max(local_out + local_in)
    return _Profile(blocks, paths, *loads, remote_peers)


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
