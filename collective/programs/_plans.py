"""Lowers a plan to the steps that the C executor runs."""

from collections.abc import Sequence

from kungfu.collective.programs._blocks import Blocks
from kungfu.collective.programs._program import Program, Stage
from kungfu.collective.strategies import Action, Buffer, Collective, Plan, dependencies
from kungfu.native import lib

# Large enough to hide a system call, and small enough to be forwarded while still in cache.
SEGMENT_BYTES = 512 * 1024


def lower_plan(
    program: Program,
    collective: Collective,
    partial_bytes: int,
    plan: Plan,
    blocks: Blocks,
    ranks: Sequence[int],
    is_compressed: bool = False,
) -> Stage:
    """A stage over lanes. `ranks` maps the plan's peers to the group's ranks."""
    segment = SEGMENT_BYTES // partial_bytes
    if is_compressed:
        # One pass. Otherwise each segment would wait for a round trip of the one before it.
        segment = max(segment, *(block.length for block in blocks.values()))
    scratch: dict[int, int] = {}
    scratch_count = 0
    for step in plan.steps:
        if Buffer.SCRATCH in (step.source, step.target) and step.block not in scratch:
            scratch[step.block] = scratch_count
            scratch_count += min(blocks[step.block].length, lib.KF_SEGMENT_WINDOW * segment)

    steps: list[dict[str, int]] = []
    waits: list[int] = []
    heads: list[int] = []
    tails: dict[tuple[bool, int | None], dict[str, int]] = {}
    for step, earlier in zip(plan.steps, dependencies(collective, plan), strict=True):
        block = blocks[step.block]
        offsets = (block.input, block.output, scratch.get(step.block, 0))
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
        waits += earlier

    native = {
        "steps": program.new("kf_step[]", steps),
        "dependencies": program.new("int[]", waits),
        "queue_heads": program.new("int[]", heads),
        "step_count": len(steps),
        "queue_count": len(heads),
        "segment": segment,
        "scratch_count": scratch_count,
        "is_compressed": is_compressed,
    }
    return {"plan": program.new("kf_plan *", native)}
