"""Checks one rank's plan by itself. A plan that passes is safe to hand to native code."""

from numbers import Integral
from typing import Any

from kungfu.collective.strategies import Action, Buffer, Collective, Plan, Step

# Looking a member up on its class is slow enough to show in a plan of millions of steps.
INPUT, OUTPUT, SCRATCH = Buffer
SEND, RECEIVE, REDUCE, COPY = Action

MAX_BLOCKS = 1 << 20  # for the collectives that choose their own number

_FIELDS = ("peer", "source", "target", "wire")
_NEEDED = {
    SEND: ("peer", "source"),
    RECEIVE: ("peer", "target", "wire"),
    REDUCE: _FIELDS,
    COPY: ("source", "target"),
}


class PlanError(ValueError):
    """A plan breaks the executor's rules, or does not compute its collective."""


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def held_blocks(
    collective: Collective, blocks: int, size: int, rank: int, root: int
) -> tuple[range, range]:
    """The blocks in this rank's INPUT and in its OUTPUT."""
    every, own = range(blocks), range(rank, rank + 1)
    on_root = every if rank == root else range(0)
    return {
        Collective.ALL_REDUCE: (every, every),
        Collective.REDUCE: (every, on_root),
        Collective.BROADCAST: (on_root, every),
        Collective.SCAN: (every, every),
        Collective.EXCLUSIVE_SCAN: (every, every if rank else range(0)),
        Collective.REDUCE_SCATTER: (every, own),
        Collective.SCATTER: (on_root, own),
        Collective.ALL_GATHER: (own, every),
        Collective.GATHER: (own, on_root),
        Collective.ALL_TO_ALL: (range(rank * size, (rank + 1) * size), range(rank, blocks, size)),
    }[collective]


def _fault_in_fields(collective: Collective, step: Step) -> str | None:
    """Describes a field of the step that is missing, unwanted or of the wrong type, if any."""
    if not isinstance(step.action, Action):
        return f"its action must be an Action, not {step.action!r}"
    for name in _FIELDS:
        value = getattr(step, name)
        if (value is None) == (name in _NEEDED[step.action]):
            return f"a {step.action.name} {'needs a' if value is None else 'takes no'} {name}"
        if name != "peer" and value is not None and not isinstance(value, Buffer):
            return f"its {name} must be a Buffer, not {value!r}"
    if not isinstance(step.incoming_first, bool):
        return f"incoming_first must be True or False, not {step.incoming_first!r}"
    if step.target == INPUT:
        return "it writes INPUT, which is read-only"
    if step.action == COPY and step.source == step.target:
        return "it copies a block onto itself"
    if step.action == REDUCE and not collective.is_reducing:
        return f"{collective} has nothing to reduce"
    if collective.is_reducing and OUTPUT in (step.source, step.wire):
        if step.action == REDUCE or step.target == SCRATCH:
            return (
                "it uses a value from OUTPUT as a partial result, but that is already averaged and "
                "rounded. Keep partial results in SCRATCH"
            )
    return None


def validate_plan(collective: Collective, plan: Plan, size: int, rank: int, root: int) -> None:
    """Raises PlanError unless every step is well formed and stays inside this rank's buffers."""
    if not isinstance(plan, Plan) or not isinstance(plan.steps, tuple | list):
        found = type(plan.steps if isinstance(plan, Plan) else plan).__name__
        raise PlanError(f"rank {rank}: expected a Plan with a tuple of steps, but found {found}.")
    blocks = plan.blocks
    fixed = size * size if collective == Collective.ALL_TO_ALL else size
    fewest, most = (1, MAX_BLOCKS) if collective.is_elementwise else (fixed, fixed)
    if not is_integer(blocks) or not fewest <= blocks <= most:
        allowed = most if fewest == most else f"{fewest} to {most}"
        raise PlanError(
            f"rank {rank}: the plan has {blocks!r} blocks; {collective} takes {allowed}."
        )
    inputs, outputs = held_blocks(collective, blocks, size, rank, root)
    only_own_blocks = collective == Collective.ALL_TO_ALL
    # Plans repeat a few combinations of fields. They are told apart by identity, as 1.0 == 1.
    sound: set[tuple[int | bool, ...]] = set()

    def find_fault(step: Any) -> str | None:
        if not isinstance(step, Step):
            return f"expected a Step, but found {type(step).__name__}"
        action, block, peer, source, target, wire, first = step
        fields = (id(action), peer is None, id(source), id(target), id(wire), id(first))
        if fields not in sound:
            if fault := _fault_in_fields(collective, step):
                return fault
            sound.add(fields)
        if not (type(block) is int or is_integer(block)) or not 0 <= block < blocks:
            return f"block {block!r} is not one of the plan's blocks, 0 to {blocks - 1}"
        if peer is not None:
            if not (type(peer) is int or is_integer(peer)) or not 0 <= peer < size:
                return f"peer {peer!r} is not one of the ranks, 0 to {size - 1}"
            if peer == rank:
                return "its peer is the rank itself. Use a COPY"
        if source is INPUT and block not in inputs:
            return f"this rank's INPUT does not hold block {block} in {collective}"
        if (source is OUTPUT or target is OUTPUT) and block not in outputs:
            return f"this rank's OUTPUT does not hold block {block} in {collective}"
        if only_own_blocks and block not in inputs and block not in outputs:
            return f"this rank is neither the source nor the destination of block {block}"
        return None

    for number, step in enumerate(plan.steps):
        if fault := find_fault(step):
            raise PlanError(f"rank {rank}, step {number}: {fault}.")
