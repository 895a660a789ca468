"""Chooses how a call runs, from its size, the hosts, the strategy and the tuning alone.

The compiler builds what is chosen here, and `collective/cost.py` prices it.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

from kungfu.collective import strategies
from kungfu.collective.layout import RankLayout
from kungfu.collective.programs._blocks import Extent
from kungfu.collective.programs._plans import SEGMENT_BYTES
from kungfu.collective.strategies import Collective, Strategy, Tuning
from kungfu.native import lib
from kungfu.transport.connections import window_for

_MIB = 1 << 20
# Moving data as a reduction copies whole frames, one after the other, so it pays only when tiny.
_GATHERING_PENALTY = 8
# Between hosts, each hop carries the whole frame, where a plan would send a few of its blocks.
_BLOCKWISE_PENALTY = 4
# Each takes a lane to every other.
_MOST_DIRECT_HOSTS = 32
# Streams that share a link fill it less well than the ring's one. So they pay only while a host's
# share would cross a link of this many bytes a second within a round trip.
_SLOW_LINK = 12.5e6
# Links idle at the end of each tile. This one puts about as much on them as a plain one of 16 MiB.
_COMPRESSED_TILE_BYTES = 64 * _MIB
# What a board moves in the time of a hop between hosts.
_HOP_BYTES = 128 << 10


class Scheme(Enum):
    INLINE = auto()  # the data travels in the ballots
    BOARD = auto()  # one exchange, on the only host
    SLICED = auto()  # each member reduces a slice on its board, and runs the plan on that
    LEADERS = auto()  # one rank of each host runs the plan
    FLAT = auto()  # all ranks run the plan


class Choice(NamedTuple):
    scheme: Scheme
    strategy: Strategy
    uses_boards: bool = False
    is_compressed: bool = False  # between hosts
    tile: int = 0  # the most units of a block that a stage takes
    tiles_at_once: int = 1  # in one pass of the plan
    overlaps: bool = False  # one tile's plan with the exchanges of the tiles around it


def choose(
    extent: Extent, layout: RankLayout, strategy: Strategy, tuning: Tuning, *, may_compress: bool
) -> Choice:
    collective, is_small = extent.collective, _is_small(extent, layout, tuning)
    if strategy.name == "AUTO":
        strategy = tuning.strategy_for(collective, extent.total * extent.unit_bytes)
    is_auto, hosts = strategy.name == "AUTO", len(set(layout.hosts))
    # Within one host, and in a call that is bound by latency, rounding would gain nothing.
    is_compressed = may_compress and hosts > 1 and not is_small
    if is_auto and is_small:
        return Choice(Scheme.INLINE, strategy)

    uses_boards = (is_auto or is_compressed) and layout.most_members > 1 and not collective.is_scan
    is_even = layout.most_members * len(layout.boards) == layout.size
    if uses_boards and len(layout.boards) == 1:
        scheme = Scheme.BOARD
    elif uses_boards and is_even and collective == Collective.ALL_REDUCE:
        scheme = Scheme.SLICED
    elif (is_compressed and hosts < layout.size) or (uses_boards and collective.is_elementwise):
        scheme = Scheme.LEADERS
    else:
        scheme = Scheme.FLAT

    # A pipeline drains at the end of a tile, which costs more the longer it is.
    tile_bytes = _COMPRESSED_TILE_BYTES if is_compressed else min(max(4, layout.size), 24) * _MIB
    has_two_levels = scheme in (Scheme.SLICED, Scheme.LEADERS)
    may_overlap = has_two_levels and collective == Collective.ALL_REDUCE and not is_compressed
    if may_overlap:
        # The first and the last tile's exchanges overlap nothing, and each tile adds a plan's hops.
        balanced = math.isqrt(extent.total * extent.partial_bytes * hosts * _HOP_BYTES)
        tile_bytes = min(tile_bytes, max(SEGMENT_BYTES, -(-balanced // _HOP_BYTES) * _HOP_BYTES))
    at_once = max(1, 2 * window_for(layout.round_trip) // tile_bytes) if layout.is_distant else 1
    if not collective.is_elementwise:
        tile_bytes = max(SEGMENT_BYTES, tile_bytes // layout.size // 64 * 64)
    tile = tile_bytes // extent.partial_bytes
    if is_compressed:
        strategy = strategies.compressed
    elif is_auto:
        strategy = _auto_strategy(extent, layout, tuning, tile) or strategy
    overlaps = may_overlap and not layout.is_distant and extent.longest > tile
    return Choice(scheme, strategy, uses_boards, is_compressed, tile, at_once, overlaps)


def _is_small(extent: Extent, layout: RankLayout, tuning: Tuning) -> bool:
    collective = extent.collective
    if layout.size == 1 or collective == Collective.ALL_TO_ALL or collective.is_scan:
        return False
    frame_bytes = extent.total * extent.partial_bytes
    local_bytes, network_bytes = strategies.small_call_bytes(
        frame_bytes, len(layout.boards), layout.most_members
    )
    if not collective.is_reducing:
        local_bytes *= _GATHERING_PENALTY
    if not collective.is_elementwise:
        network_bytes *= _BLOCKWISE_PENALTY
    return bool(
        frame_bytes <= lib.KF_MAX_INLINE_BYTES
        and local_bytes <= tuning.local_small_bytes
        and network_bytes <= tuning.network_small_bytes
    )


def _auto_strategy(
    extent: Extent, layout: RankLayout, tuning: Tuning, tile: int
) -> Strategy | None:
    """What AUTO runs in place of the ring, if anything."""
    collective, hosts, members = extent.collective, len(layout.boards), layout.most_members
    nbytes = extent.total * extent.unit_bytes
    if members > 1 and collective in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER):
        # Halving keeps its largest rounds within the hosts only if they halve evenly too.
        halves_evenly = members.bit_count() == 1 and members * hosts == layout.size
        is_short = nbytes < hosts * _HOP_BYTES // 8
        return strategies.auto_medium if halves_evenly or is_short else None
    # Each tile pays for the ring's hops again. A chain has half as many.
    tile_bytes = nbytes * min(tile, extent.longest) // max(extent.longest, 1)
    tile_bytes *= 2 if collective in (Collective.BROADCAST, Collective.REDUCE) else 1
    is_large = tuning.takes_ring(collective, tile_bytes, hosts, layout.size)
    if collective == Collective.ALL_REDUCE and 2 < hosts <= _MOST_DIRECT_HOSTS:
        is_brief = nbytes <= hosts * layout.round_trip * _SLOW_LINK
        return strategies.auto_direct if is_brief or not is_large else None
    return None if is_large else strategies.auto_medium
