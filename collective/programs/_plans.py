"""Lowers a plan to the steps that the C executor runs.

A plan usually runs on one tile, a segment at a time, so that data is passed on while it is still in
cache. But each segment then waits for the latency of every hop. So on a long link, a plan runs on
many tiles in one pass: each step is done for all of them before the next.

    on a short link    a0 b0 c0    a1 b1 c1    a2 b2 c2      (steps a, b, c; tiles 0, 1, 2)
    on a long link     a0 a1 a2    b0 b1 b2    c0 c1 c2

Every element meets the same steps either way, so what was measured of a link changes no bit.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from kungfu.collective.programs._blocks import Blocks
from kungfu.collective.programs._program import Program
from kungfu.collective.strategies import Action, Buffer, Collective, Plan, dependencies
from kungfu.native import lib

# Large enough to hide a system call, and small enough to be forwarded while still in cache.
SEGMENT_BYTES = 512 * 1024


class PlanStage(NamedTuple):
    """A stage over lanes, on one tile. `ranks` maps the plan's peers to the group's ranks."""

    collective: Collective
    plan: Plan
    blocks: Blocks
    ranks: Sequence[int]
    is_compressed: bool = False


def lower_plan(
    program: Program, stage: PlanStage, tiles: Sequence[Blocks], segment: int | None
) -> Any:
    """The stage's plan on the blocks of all these tiles. With no `segment`, it has one pass."""
    plan, ranks = stage.plan, stage.ranks
    segment = segment or max(1, *(block.length for tile in tiles for block in tile.values()))
    scratch: dict[tuple[int, int], int] = {}
    scratch_count = 0
    for step, tile in product(plan.steps, range(len(tiles))):
        if Buffer.SCRATCH in (step.source, step.target) and (tile, step.block) not in scratch:
            scratch[tile, step.block] = scratch_count
            scratch_count += min(tiles[tile][step.block].length, lib.KF_SEGMENT_WINDOW * segment)

    steps: list[dict[str, int]] = []
    waits: list[int] = []
    heads: list[int] = []
    tails: dict[tuple[bool, int | None], dict[str, int]] = {}
    ordered = zip(plan.steps, dependencies(stage.collective, plan), strict=True)
    for (step, earlier), tile in product(ordered, range(len(tiles))):
        block = tiles[tile][step.block]
        offsets = (block.input, block.output, scratch.get((tile, step.block), 0))
        source, target = step.source or Buffer.INPUT, step.target or Buffer.INPUT
        lowered = {
            "action": step.action,
            "peer": -1 if step.peer is None else ranks[step.peer],
            "source": source,
            "target": target,
            "wire": step.wire or Buffer.INPUT,
            "incoming_first": bool(step.incoming_first),
            "source_offset": offsets[source],
            "target_offset": offsets[target],
            "count": block.length,
            "first_dependency": len(waits),
            "dependency_count": len(earlier),
            "next": -1,
            "residual_offset": block.output,
        }
        if step.peer is not None and block.length:
            program.peers.add(ranks[step.peer])
        queue = (step.action == Action.SEND, step.peer)
        if queue in tails:
            tails[queue]["next"] = len(steps)
        else:
            heads.append(len(steps))
        tails[queue] = lowered
        steps.append(lowered)
        waits += [index * len(tiles) + tile for index in earlier]

    native = {
        "steps": program.new("kf_step[]", steps),
        "dependencies": program.new("int[]", waits),
        "queue_heads": program.new("int[]", heads),
        "step_count": len(steps),
        "queue_count": len(heads),
        "segment": segment,
        "scratch_count": scratch_count,
        "is_compressed": stage.is_compressed,
    }
    return program.new("kf_plan *", native)
