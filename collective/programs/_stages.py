"""Builds the stages of a call that is too large to travel in a ballot.

The arrays are worked through in tiles. That bounds scratch memory, and lets GPU copies of one
tile overlap the communication of another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kungfu.collective.layout import RankLayout
from kungfu.collective.programs._blocks import ALIGNMENT, Block, Blocks, Extent, cropped, slices
from kungfu.collective.programs._exchanges import lower_exchange
from kungfu.collective.programs._plans import SEGMENT_BYTES, lower_plan
from kungfu.collective.programs._program import Program, Stage
from kungfu.collective.strategies import Action, Buffer, Collective, Plan, Step, ranks_by_host
from kungfu.native import lib

_MIB = 1 << 20
# Links idle at the end of each tile. This one puts about as much on them as a plain one of 16 MiB.
_COMPRESSED_TILE_BYTES = 64 * _MIB
_EVERYTHING = 2**64 - 1
_CONVERSION = Plan(1, (Step(Action.COPY, 0, source=Buffer.INPUT, target=Buffer.OUTPUT),))

# (collective, hosts, rank, root) -> a plan that is safe to run
PlanSource = Callable[[Collective, tuple[int, ...], int, int], Plan]


@dataclass
class StageBuilder:
    """Fills a program with stages, each an exchange on the board or a plan over lanes."""

    program: Program
    extent: Extent
    layout: RankLayout
    plans: PlanSource
    use_boards: bool
    is_compressed: bool = False  # between hosts

    def __post_init__(self) -> None:
        self._collective, self._type = self.extent.collective, self.extent.type
        self._partial = lib.kf_partial_type(self._type)
        self._partial_bytes = lib.kf_type_size(self._partial)
        self._exchange = partial(lower_exchange, self.program, self.layout)
        self._lowered = partial(lower_plan, self.program, self._collective, self._partial_bytes)
        self._slices = partial(
            slices, alignment=lib.KF_INT8_BLOCK if self.is_compressed else ALIGNMENT
        )

    def build(self) -> None:
        extent, size = self.extent, self.layout.size
        # A pipeline drains at the end of a tile, which costs more the longer it is.
        tile_bytes = min(max(4, size), 24) * _MIB
        if self.is_compressed:
            tile_bytes = _COMPRESSED_TILE_BYTES
        if not self._collective.is_elementwise:
            tile_bytes = max(SEGMENT_BYTES, tile_bytes // size // 64 * 64)
        tile = tile_bytes // self._partial_bytes
        stages: list[Stage] = []
        by_blocks: dict[tuple[Any, ...], list[Stage]] = {}
        for start in range(0, extent.longest, tile):
            length = min(tile, extent.longest - start)
            blocks = cropped(extent.blocks, start, length)
            if (key := (length, *blocks.values())) not in by_blocks:
                by_blocks[key] = self._tile(blocks, length)
            end_bytes = (start + length) * extent.unit_bytes
            stages += [self._placed(stage, start, end_bytes) for stage in by_blocks[key]]
            stages[-1]["final_bytes"] = end_bytes if extent.is_even else 0
        self.program.native.stages = self.program.new("kf_stage[]", stages)
        self.program.native.stage_count = len(stages)

    def _placed(self, stage: Stage, start: int, end_bytes: int) -> Stage:
        placed = stage | {"needed_bytes": end_bytes if self.extent.is_even else _EVERYTHING}
        for side in ("input", "output"):
            if stage[side] != lib.KF_SCRATCH:
                placed[f"{side}_offset_bytes"] = start * self.extent.unit_bytes
        return placed

    def _tile(self, blocks: Blocks, length: int) -> list[Stage]:
        layout, collective, root = self.layout, self._collective, self.extent.root
        whole: Stage = {
            "input": lib.KF_INPUT,
            "output": lib.KF_OUTPUT,
            "input_type": self._type,
            "output_type": self._type,
            "op": self.extent.op,
            "divisor": self.extent.divisor,
        }
        if self.use_boards and len(layout.boards) == 1:
            self.program.may_go_direct = collective == Collective.ALL_REDUCE
            return [whole | self._exchange(collective, blocks, length, root, self._type)]
        is_even = layout.most_members * len(layout.boards) == layout.size
        if self.use_boards and is_even and collective == Collective.ALL_REDUCE:
            return self._sliced_stages(whole, length)
        shares_hosts = self.is_compressed and len(set(layout.hosts)) < layout.size
        if shares_hosts or (self.use_boards and collective.is_elementwise):
            return self._leader_stages(whole, blocks, length)
        return [whole | self._plan(blocks, layout.hosts, range(layout.size))]

    def _sliced_stages(self, whole: Stage, length: int) -> list[Stage]:
        """Each member reduces one slice, first on its host and then with its counterparts.

        No more crosses the network than with one leader for each host, and all share the work.
        """
        layout, rank = self.layout, self.layout.rank
        parts = self._slices(length, len(layout.members))
        own, longest = parts[layout.member], max(part.length for part in parts.values())
        at_start = {member: part._replace(output=0) for member, part in parts.items()}
        peers = [ranks[layout.member] for ranks in layout.boards]
        plan = self.plans(self._collective, tuple(range(len(peers))), layout.board, 0)
        blocks = {
            number: block._replace(output=own.output + block.output)
            for number, block in self._slices(own.length, plan.blocks).items()
        }
        first, second = self._partial_stages(whole, own.length)
        return [
            first
            | self._exchange(Collective.REDUCE_SCATTER, at_start, longest, rank, self._partial),
            second | self._lowered(plan, blocks, peers, self.is_compressed),
            whole
            | {"input": lib.KF_OUTPUT}
            | self._exchange(Collective.ALL_GATHER, parts, longest, rank, self._type),
        ]

    def _partial_stages(self, whole: Stage, length: int) -> tuple[Stage, Stage]:
        """Two stages, of which the first leaves `length` partial results for the second."""
        native = self.program.native
        native.intermediate_bytes = max(native.intermediate_bytes, length * self._partial_bytes)
        return (
            whole | {"output": lib.KF_SCRATCH, "output_type": self._partial, "divisor": 1},
            whole | {"input": lib.KF_SCRATCH, "input_type": self._partial},
        )

    def _leader_stages(self, whole: Stage, blocks: Blocks, length: int) -> list[Stage]:
        """Each host has a leader: reduce to it, run the plan among hosts, and spread."""
        layout, root, stages = self.layout, self.extent.root, []
        hosts = sorted(ranks_by_host(layout.hosts))
        leaders = [root if root in ranks else ranks[0] for ranks in hosts]
        members = next(ranks for ranks in hosts if layout.rank in ranks)
        leader, has_others = leaders[hosts.index(members)], len(members) > 1
        # All leaders must start from the same type, since it is the type on the wire.
        if self._collective.is_reducing and (has_others or self._type != self._partial):
            local, whole = self._partial_stages(whole, length if leader == layout.rank else 0)
            if has_others:
                local |= self._on_host(Collective.REDUCE, length, members, leader, self._partial)
            else:
                local |= self._lowered(_CONVERSION, blocks, ())
            stages.append(local)
        if leader == layout.rank:
            stages.append(whole | self._plan(blocks, tuple(range(len(leaders))), leaders))
        if has_others and self._collective != Collective.REDUCE:
            spread = whole | {"input": lib.KF_OUTPUT, "input_type": self._type, "divisor": 1}
            spread |= self._on_host(Collective.BROADCAST, length, members, leader, self._type)
            stages.append(spread)
        return stages

    def _on_host(
        self, collective: Collective, length: int, members: Sequence[int], root: int, widest: int
    ) -> Stage:
        """On the board. A compressed call gets here even if ranks share no memory."""
        if self.use_boards:
            return self._exchange(collective, {0: Block(length, 0, 0)}, length, root, widest)
        places = members.index(self.layout.rank), members.index(root)
        plan = self.plans(collective, (0,) * len(members), *places)
        blocks = slices(length, plan.blocks)
        return lower_plan(self.program, collective, self._partial_bytes, plan, blocks, members)

    def _plan(self, blocks: Blocks, hosts: tuple[int, ...], ranks: Sequence[int]) -> Stage:
        rank, root = ranks.index(self.layout.rank), ranks.index(self.extent.root)
        plan = self.plans(self._collective, hosts, rank, root)
        if self._collective.is_elementwise:
            blocks = self._slices(blocks[0].length, plan.blocks)
        return self._lowered(plan, blocks, ranks, self.is_compressed)
