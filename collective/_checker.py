"""Proves plans right by running them on symbols.

`validate_plan` sees one rank, and makes its plan safe to hand to native code. `check_strategy` sees
all ranks, and also proves that:

- the n-th send from one rank to another meets the n-th receive, in block and in wire buffer;
- the steps can finish even if every send waits for its receive;
- nothing reads a block before it is written, or reads INPUT after an in-place call overwrote it;
- every block of OUTPUT is written once, with each rank's contribution in it exactly once;
- an all_reduce gives all ranks the same expression, operand order included, so the same bits.

No step changes the number of a block, so none of this depends on the blocks' sizes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from kungfu.collective._errors import name_ranks
from kungfu.collective._plan import (
    ELEMENTWISE,
    REDUCING,
    Action,
    Buffer,
    Collective,
    Plan,
    Step,
    dependencies,
)
from kungfu.collective._strategies import StrategyChoice, number_hosts, resolve_strategy

INPUT, OUTPUT, SCRATCH = Buffer.INPUT, Buffer.OUTPUT, Buffer.SCRATCH
SEND, RECEIVE, REDUCE, COPY = Action.SEND, Action.RECEIVE, Action.REDUCE, Action.COPY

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


class Operation(NamedTuple):
    """A step that writes a block, with the send that feeds it, if any."""

    rank: int
    number: int
    step: Step


def _describe(rank: int, number: int, step: Step) -> str:
    peer = (
        "" if step.peer is None else f" {'to' if step.action == SEND else 'from'} rank {step.peer}"
    )
    return f"rank {rank}, step {number} ({step.action.name} of block {step.block}{peer})"


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _held_blocks(
    collective: Collective, blocks: int, size: int, rank: int, root: int
) -> tuple[range, range]:
    """The blocks in this rank's INPUT and in its OUTPUT."""
    every, own = range(blocks), range(rank, rank + 1)
    on_root = every if rank == root else range(0)
    return {
        Collective.ALL_REDUCE: (every, every),
        Collective.REDUCE: (every, on_root),
        Collective.BROADCAST: (on_root, every),
        Collective.REDUCE_SCATTER: (every, own),
        Collective.SCATTER: (on_root, own),
        Collective.ALL_GATHER: (own, every),
        Collective.GATHER: (own, on_root),
        Collective.ALL_TO_ALL: (range(rank * size, (rank + 1) * size), range(rank, blocks, size)),
    }[collective]


def _fault_in_fields(collective: Collective, step: Step) -> str | None:
    """What is wrong with a step, whatever the values of its block and peer."""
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
    if step.action == REDUCE and collective not in REDUCING:
        return f"{collective} has nothing to reduce"
    if collective in REDUCING and OUTPUT in (step.source, step.wire):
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
    fewest, most = (1, MAX_BLOCKS) if collective in ELEMENTWISE else (fixed, fixed)
    if not _is_integer(blocks) or not fewest <= blocks <= most:
        allowed = most if fewest == most else f"{fewest} to {most}"
        raise PlanError(
            f"rank {rank}: the plan has {blocks!r} blocks; {collective} takes {allowed}."
        )
    inputs, outputs = _held_blocks(collective, blocks, size, rank, root)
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
        if not (type(block) is int or _is_integer(block)) or not 0 <= block < blocks:
            return f"block {block!r} is not one of the plan's blocks, 0 to {blocks - 1}"
        if peer is not None:
            if not (type(peer) is int or _is_integer(peer)) or not 0 <= peer < size:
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


def execution_order(collective: Collective, plans: Sequence[Plan]) -> list[Operation]:
    """The receives, reduces and copies of all ranks, in an order that needs no buffering.

    A send happens together with its receive, which reads the peer's `wire` buffer at that moment.
    """
    nodes: list[tuple[int, int, Step]] = []
    waits_for: list[list[int]] = []
    sends: defaultdict[tuple[int, int | None], list[int]] = defaultdict(list)
    receives: defaultdict[tuple[int | None, int], list[int]] = defaultdict(list)
    for rank, plan in enumerate(plans):
        first = len(nodes)
        copies: list[int] = []
        for number, earlier in enumerate(dependencies(collective, plan)):
            step = plan.steps[number]
            if step.action is COPY:
                queue = copies
            elif step.action is SEND:
                queue = sends[rank, step.peer]
            else:
                queue = receives[step.peer, rank]
            waits = queue[-1:]
            for other in earlier:
                waits.append(first + other)
            waits_for.append(waits)
            queue.append(first + number)
            nodes.append((rank, number, step))

    streams: dict[Any, list[int]] = {**sends, **receives}
    for stream in streams:
        sent, received = sends[stream], receives[stream]
        for send, receive in zip(sent, received, strict=False):
            sending, receiving = nodes[send][2], nodes[receive][2]
            if sending.block != receiving.block:
                raise PlanError(
                    f"{_describe(*nodes[receive])} meets {_describe(*nodes[send])}. "
                    "Sends and receives between two ranks match in order."
                )
            if sending.source is not receiving.wire:
                raise PlanError(
                    f"{_describe(*nodes[receive])} has a wire that is not the source of "
                    f"{_describe(*nodes[send])}. They must name the same buffer."
                )
            waits_for[receive] += waits_for[send]
            waits_for[send] = [receive]
        if len(sent) > len(received):
            raise PlanError(f"{_describe(*nodes[sent[len(received)]])} has no matching receive.")
        if len(received) > len(sent):
            raise PlanError(f"{_describe(*nodes[received[len(sent)]])} has no matching send.")

    ordered = (nodes[node] for node in _sort_by_waits(nodes, waits_for))
    return [Operation._make(node) for node in ordered if node[2].action is not SEND]


def _sort_by_waits(nodes: list[tuple[int, int, Step]], waits_for: list[list[int]]) -> list[int]:
    unseen, on_path, done = 0, 1, 2
    state = [unseen] * len(nodes)
    order = []
    stack = list(reversed(range(len(nodes))))
    while stack:
        node = stack.pop()
        if node < 0:  # ~node marks the end of that node's visit
            state[~node] = done
            order.append(~node)
        elif state[node] == unseen:
            state[node] = on_path
            stack.append(~node)
            stack += waits_for[node]
        elif state[node] == on_path:
            cycle = [~entry for entry in stack[stack.index(~node) :] if entry < 0]
            shown = "; ".join(_describe(*nodes[member]) for member in cycle[:8])
            more = f"; and {len(cycle) - 8} more" if len(cycle) > 8 else ""
            raise PlanError(
                "deadlock when sends wait for their receives. Each of these, or the send that "
                f"feeds it, waits for the next, and the last for the first: {shown}{more}."
            )
    return order


def _ranks_in(mask: int) -> str:
    return name_ranks(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


def _check_reads_and_writes(
    collective: Collective, plan: Plan, size: int, rank: int, root: int
) -> None:
    # `dependencies` keeps the accesses to one block in the plan's order, so one rank tells all.
    overwrites_input = collective in ELEMENTWISE and collective in REDUCING
    written = set()
    for number, step in enumerate(plan.steps):
        _, block, _, source, target, _, _ = step
        fault = None
        if source is INPUT:
            if overwrites_input and (block, OUTPUT) in written:
                fault = "reads INPUT after writing OUTPUT, the same memory in an in-place call"
        elif source is not None and (block, source) not in written:
            fault = f"reads {source.name} before any step writes that block"
        if target is OUTPUT and (block, OUTPUT) in written:
            fault = "writes that block of OUTPUT a second time"
        if fault:
            raise PlanError(f"{_describe(rank, number, step)} {fault}.")
        written.add((block, target))
    for block in _held_blocks(collective, plan.blocks, size, rank, root)[1]:
        if (block, OUTPUT) not in written:
            raise PlanError(f"rank {rank}: no step writes block {block} of OUTPUT.")


def _check_reductions(operations: list[Operation], size: int) -> None:
    # An expression is a number: rank r's input is r, and each distinct pair gets the next one.
    expressions: dict[tuple[int, int], int] = {}
    contributors = [1 << rank for rank in range(size)]
    everyone = (1 << size) - 1
    values: dict[tuple[Any, int, Buffer | None], int] = {}
    results: dict[int, tuple[int, Operation]] = {}
    for operation in operations:
        rank, _, (action, block, peer, source, target, wire, incoming_first) = operation
        # INPUT is never stored, and nothing unwritten is read, so a miss is the rank's own input.
        if peer is None:
            value = values.get((rank, block, source), rank)
        else:
            value = values.get((peer, block, wire), peer)
        if action is REDUCE:
            local = values.get((rank, block, source), rank)
            if twice := contributors[local] & contributors[value]:
                raise PlanError(
                    f"{_describe(*operation)} counts the contribution of {_ranks_in(twice)} twice."
                )
            pair = (value, local) if incoming_first else (local, value)
            value = expressions.setdefault(pair, len(contributors))
            if value == len(contributors):
                contributors.append(contributors[pair[0]] | contributors[pair[1]])
        values[rank, block, target] = value
        if target is not OUTPUT:
            continue
        if contributors[value] != everyone:
            raise PlanError(
                f"{_describe(*operation)} writes OUTPUT without the contribution of "
                f"{_ranks_in(everyone ^ contributors[value])}. Keep partial results in SCRATCH."
            )
        agreed, first = results.setdefault(block, (value, operation))
        if value != agreed:
            raise PlanError(
                f"{_describe(*operation)} and {_describe(*first)} combine the contributions in "
                "different orders, so their bits may differ. Finish each block on one rank, or "
                "agree on the operand order with incoming_first."
            )


def check_strategy(
    strategy: StrategyChoice, collective: Collective | str, hosts: Iterable[Hashable], root: int = 0
) -> None:
    """Raises PlanError unless the plans of all ranks together compute `collective`.

    `strategy` is a name, a list of parents or a plan function. `hosts` names every rank's host.
    """
    collective = Collective(collective)
    layout = number_hosts(hosts)
    size = len(layout)
    if not _is_integer(root) or not 0 <= root < size:
        raise ValueError(f"root is {root!r}, but ranks run from 0 to {size - 1}.")
    resolved = resolve_strategy(strategy, size)
    plans = [resolved.plan(collective, layout, rank, root) for rank in range(size)]
    try:
        for rank, plan in enumerate(plans):
            validate_plan(collective, plan, size, rank, root)
            if plan.blocks != plans[0].blocks:
                raise PlanError(
                    f"rank {rank} has {plan.blocks} blocks, but rank 0 has {plans[0].blocks}."
                )
        operations = execution_order(collective, plans)
        for rank, plan in enumerate(plans):
            _check_reads_and_writes(collective, plan, size, rank, root)
        # In the other collectives a block has one origin, so whatever was written is right.
        if collective in REDUCING:
            _check_reductions(operations, size)
    except PlanError as error:
        raise PlanError(f"The {collective} plan of {resolved.name} is wrong: {error}") from None
