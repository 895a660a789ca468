"""Proves the plans of all ranks right by running them on symbols:

- the n-th send from one rank to another meets the n-th receive, in block and in wire buffer;
- the steps can finish even if every send waits for its receive;
- nothing reads a block before it is written, or reads INPUT after an in-place call overwrote it;
- every block of OUTPUT is written once, with each contribution that is due exactly once;
- an all_reduce gives all ranks the same expression, operand order included, so the same bits.

No step changes the number of a block, so none of this depends on the blocks' sizes.
"""

from collections.abc import Hashable, Iterable

from kungfu.collective import strategies
from kungfu.collective.checker import _validation as validation
from kungfu.collective.checker._schedule import RankStep, describe, execution_order
from kungfu.collective.checker._validation import INPUT, OUTPUT, REDUCE, PlanError
from kungfu.collective.strategies import Buffer, Collective, Plan, StrategyChoice
from kungfu.native.formatting import name_ranks


def _ranks_in(mask: int) -> str:
    return name_ranks(rank for rank in range(mask.bit_length()) if mask >> rank & 1)


def _check_reads_and_writes(
    collective: Collective, plan: Plan, size: int, rank: int, root: int
) -> None:
    # `dependencies` keeps the accesses to one block in the plan's order, so one rank tells all.
    overwrites_input = collective.is_elementwise and collective.is_reducing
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
            raise PlanError(f"{describe(rank, number, step)} {fault}.")
        written.add((block, target))
    for block in validation.held_blocks(collective, plan.blocks, size, rank, root)[1]:
        if (block, OUTPUT) not in written:
            raise PlanError(f"rank {rank}: no step writes block {block} of OUTPUT.")


def _check_reductions(collective: Collective, operations: list[RankStep], size: int) -> None:
    # An expression is a number: rank r's input is r, and each distinct pair gets the next one.
    expressions: dict[tuple[int, int], int] = {}
    contributors = [1 << rank for rank in range(size)]
    values: dict[tuple[int, int, Buffer | None], int] = {}
    results: dict[int, tuple[int, RankStep]] = {}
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
                    f"{describe(*operation)} counts the contribution of {_ranks_in(twice)} twice."
                )
            pair = (value, local) if incoming_first else (local, value)
            value = expressions.setdefault(pair, len(contributors))
            if value == len(contributors):
                contributors.append(contributors[pair[0]] | contributors[pair[1]])
        values[rank, block, target] = value
        if target is not OUTPUT:
            continue
        due = (1 << collective.contributors(size, rank)) - 1
        if extra := contributors[value] & ~due:
            raise PlanError(
                f"{describe(*operation)} writes OUTPUT with the contribution of "
                f"{_ranks_in(extra)}, which {collective} leaves out on this rank."
            )
        if contributors[value] != due:
            raise PlanError(
                f"{describe(*operation)} writes OUTPUT without the contribution of "
                f"{_ranks_in(due ^ contributors[value])}. Keep partial results in SCRATCH."
            )
        agreed, first = results.setdefault(block, (value, operation))
        if value != agreed and not collective.is_scan:
            raise PlanError(
                f"{describe(*operation)} and {describe(*first)} combine the contributions in "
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
    layout = strategies.number_hosts(hosts)
    size = len(layout)
    if not validation.is_integer(root) or not 0 <= root < size:
        raise ValueError(f"root is {root!r}, but ranks run from 0 to {size - 1}.")
    resolved = strategies.resolve_strategy(strategy, size)
    plans = [resolved.plan(collective, layout, rank, root) for rank in range(size)]
    try:
        for rank, plan in enumerate(plans):
            validation.validate_plan(collective, plan, size, rank, root)
            if plan.blocks != plans[0].blocks:
                raise PlanError(
                    f"rank {rank} has {plan.blocks} blocks, but rank 0 has {plans[0].blocks}."
                )
        operations = execution_order(collective, plans)
        for rank, plan in enumerate(plans):
            _check_reads_and_writes(collective, plan, size, rank, root)
        # In the other collectives a block has one origin, so whatever was written is right.
        if collective.is_reducing:
            _check_reductions(collective, operations, size)
    except PlanError as error:
        raise PlanError(f"The {collective} plan of {resolved.name} is wrong: {error}") from None
