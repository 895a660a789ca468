"""Builds the stages of a call that is too large to travel in a ballot.

The arrays are worked through in tiles. That bounds scratch memory, and lets GPU copies of one
tile overlap the communication of another. So can one tile's work on the board, and another's plan:

    board    reduce 0   reduce 1   spread 0, reduce 2   spread 1   spread 2
    lanes               plan 0     plan 1               plan 2
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kungfu.collective.layout import RankLayout
from kungfu.collective.programs._blocks import (
    ALIGNMENT,
    Block,
    Blocks,
    Extent,
    cropped,
    shifted,
    slices,
)
from kungfu.collective.programs._choice import Choice, Scheme
from kungfu.collective.programs._exchanges import lower_exchange
from kungfu.collective.programs._plans import SEGMENT_BYTES, PlanStage, lower_plan
from kungfu.collective.programs._program import Program, Stage
from kungfu.collective.strategies import Action, Buffer, Collective, Plan, Step, ranks_by_host
from kungfu.native import lib

_EVERYTHING = 2**64 - 1
_SIDES = "input", "output"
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
    choice: Choice

    def __post_init__(self) -> None:
        self._collective, self._type = self.extent.collective, self.extent.type
        self._partial = lib.kf_partial_type(self._type)
        self._partial_bytes = self.extent.partial_bytes
        self.is_compressed = self.choice.is_compressed
        self._exchange = partial(lower_exchange, self.program, self.layout)
        self._lowered: dict[tuple[int, ...], Any] = {}
        self._slices = partial(
            slices, alignment=lib.KF_INT8_BLOCK if self.is_compressed else ALIGNMENT
        )

    def build(self) -> None:
        extent, native = self.extent, self.program.native
        tile, at_once = self.choice.tile, self.choice.tiles_at_once
        overlaps = self.choice.overlaps and len(self.layout.members) > 1
        in_flight = 2 if overlaps else at_once
        tiles: list[list[Stage]] = []
        by_blocks: dict[tuple[Any, ...], list[Stage]] = {}
        for number, start in enumerate(range(0, extent.longest, tile)):
            length = min(tile, extent.longest - start)
            blocks = cropped(extent.blocks, start, length)
            if (key := (length, *blocks.values())) not in by_blocks:
                by_blocks[key] = self._tile(blocks, length)
            end_bytes = (start + length) * extent.unit_bytes
            # No tile needs more room than the first.
            partial_offset = number % in_flight * native.intermediate_bytes
            tiles.append(
                [self._placed(x, start, end_bytes, partial_offset) for x in by_blocks[key]]
            )
            tiles[-1][-1]["final_bytes"] = end_bytes if extent.is_even else 0
        native.intermediate_bytes *= min(in_flight, len(tiles))
        stages: list[Stage] = []
        for first in range(0, len(tiles), at_once):
            for alike in zip(*tiles[first : first + at_once], strict=True):
                stages += [self._joined(alike)] if "plan" in alike[0] else alike
        if overlaps:
            stages = _overlapped(stages)
        native.stages, native.stage_count = self.program.new("kf_stage[]", stages), len(stages)

    def _placed(self, stage: Stage, start: int, end_bytes: int, partial_offset: int) -> Stage:
        # Uneven blocks make no rows for a mirror, so the whole input is loaded first.
        placed = stage | {"needed_bytes": end_bytes if self.extent.is_even else _EVERYTHING}
        for side in _SIDES:
            offset = start * self.extent.unit_bytes
            placed[f"{side}_offset_bytes"] = (
                partial_offset if stage[side] == lib.KF_SCRATCH else offset
            )
        return placed

    def _joined(self, alike: Sequence[Stage]) -> Stage:
        """One stage that runs the same plan for one or more tiles."""
        first: PlanStage = alike[0]["plan"]
        origin = {key: alike[0][key] for key in ("input_offset_bytes", "output_offset_bytes")}
        if (key := tuple(id(stage["plan"]) for stage in alike)) not in self._lowered:
            tiles = []
            for stage in alike:
                shifts = (
                    (stage[f"{side}_offset_bytes"] - origin[f"{side}_offset_bytes"])
                    // lib.kf_type_size(stage[f"{side}_type"])
                    for side in _SIDES
                )
                tiles.append(shifted(stage["plan"].blocks, *shifts))
            # Each further pass would wait for a round trip.
            has_one_pass = first.is_compressed or self.layout.is_distant
            segment = None if has_one_pass else SEGMENT_BYTES // self._partial_bytes
            self._lowered[key] = lower_plan(self.program, first, tiles, segment)
        return alike[-1] | origin | {"plan": self._lowered[key]}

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
        match self.choice.scheme:
            case Scheme.BOARD:
                self.program.may_go_direct = collective == Collective.ALL_REDUCE
                return [whole | self._exchange(collective, blocks, length, root, self._type)]
            case Scheme.SLICED:
                return self._sliced_stages(whole, length)
            case Scheme.LEADERS:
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
        blocks = shifted(self._slices(own.length, plan.blocks), 0, own.output)
        # Not our own length, which can be greater in a shorter tile.
        first, second = self._partial_stages(whole, longest)
        return [
            first
            | self._exchange(Collective.REDUCE_SCATTER, at_start, longest, rank, self._partial),
            second | {"plan": PlanStage(self._collective, plan, blocks, peers, self.is_compressed)},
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
                local |= {"plan": PlanStage(self._collective, _CONVERSION, blocks, ())}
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
        if self.choice.uses_boards:
            return self._exchange(collective, {0: Block(length, 0, 0)}, length, root, widest)
        places = members.index(self.layout.rank), members.index(root)
        plan = self.plans(collective, (0,) * len(members), *places)
        return {"plan": PlanStage(collective, plan, slices(length, plan.blocks), members)}

    def _plan(self, blocks: Blocks, hosts: tuple[int, ...], ranks: Sequence[int]) -> Stage:
        rank, root = ranks.index(self.layout.rank), ranks.index(self.extent.root)
        plan = self.plans(self._collective, hosts, rank, root)
        if self._collective.is_elementwise:
            blocks = self._slices(blocks[0].length, plan.blocks)
        return {"plan": PlanStage(self._collective, plan, blocks, ranks, self.is_compressed)}


def _overlapped(stages: list[Stage]) -> list[Stage]:
    """Puts plans in the background, and spreads each one's result once the next has begun."""
    ordered: list[Stage] = []
    delayed: list[Stage] = []
    for stage in stages:
        if "plan" in stage:
            ordered.append(stage | {"is_background": True})
        elif stage["input"] == lib.KF_OUTPUT:
            ordered += delayed
            delayed = [stage]
        else:
            ordered.append(stage)
    return ordered + [stage | {"waits_for_plan": True} for stage in delayed]
