import random

import numpy as np
import pytest

from kungfu.collective import (
    STRATEGY_NAMES,
    Action,
    Buffer,
    Collective,
    Plan,
    PlanError,
    Step,
    check_strategy,
)
from kungfu.collective.checker import validate_plan
from kungfu.collective.strategies import resolve_strategy

IN, OUT, SCRATCH = Buffer
ALL_REDUCE, REDUCE, BROADCAST, REDUCE_SCATTER, SCATTER, ALL_GATHER, GATHER, ALL_TO_ALL, *_ = (
    Collective
)


def send(peer, source, block=0):
    return Step(Action.SEND, block, peer, source)


def receive(peer, wire, target, block=0):
    return Step(Action.RECEIVE, block, peer, None, target, wire)


def reduce(peer, wire, source, target, block=0, incoming_first=False):
    return Step(Action.REDUCE, block, peer, source, target, wire, incoming_first)


def copy(source, target, block=0):
    return Step(Action.COPY, block, None, source, target)


def check(collective, *steps_by_rank, blocks=1):
    def by_hand(collective, hosts, rank, root):
        return Plan(blocks, tuple(steps_by_rank[rank]))

    check_strategy(by_hand, collective, range(len(steps_by_rank)))


def exchange(rank, incoming_first):
    """Both ranks compute the sum. Each sends a copy, so that its OUTPUT is free to be written."""
    peer = 1 - rank
    return [
        copy(IN, SCRATCH),
        send(peer, SCRATCH),
        reduce(peer, SCRATCH, IN, OUT, incoming_first=incoming_first),
    ]


def test_right_plans_pass():
    check(ALL_REDUCE, exchange(0, False), exchange(1, True))
    check(ALL_REDUCE, [reduce(1, IN, IN, OUT), send(1, OUT)], [send(0, IN), receive(0, OUT, OUT)])
    # In place, the root's copy changes nothing, so INPUT stays readable.
    check(BROADCAST, [copy(IN, OUT), send(1, IN)], [receive(0, IN, OUT)])


BROKEN = {
    "operand order": (
        "rank 0, step 2 .* and rank 1, step 2 .* different orders",
        ALL_REDUCE,
        exchange(0, False),
        exchange(1, False),
    ),
    "contribution left out": (
        "rank 0, step 0 .* without the contribution of rank 2",
        REDUCE,
        [reduce(1, IN, IN, OUT)],
        [send(0, IN)],
        [],
    ),
    "contribution from a later rank": (
        "rank 0, step 2 .* with the contribution of rank 1, which scan leaves out",
        Collective.SCAN,
        exchange(0, False),
        exchange(1, True),
    ),
    "contribution repeated": (
        "rank 0, step 1 .* contribution of rank 1 twice",
        REDUCE,
        [reduce(1, IN, IN, SCRATCH), reduce(1, IN, SCRATCH, OUT)],
        [send(0, IN), send(0, IN)],
    ),
    "contribution overwritten": (
        "rank 0, step 1 .* without the contribution of rank 1",
        REDUCE,
        [reduce(1, IN, IN, SCRATCH), reduce(2, IN, IN, OUT)],
        [send(0, IN)],
        [send(0, IN)],
    ),
    "partial result in OUTPUT": (
        "rank 0, step 1: .* already averaged and rounded",
        REDUCE,
        [reduce(1, IN, IN, OUT), reduce(2, IN, OUT, OUT)],
        [send(0, IN)],
        [send(0, IN)],
    ),
    "averaged twice": (
        "rank 1, step 1: .* already averaged and rounded",
        ALL_REDUCE,
        [reduce(1, IN, IN, OUT), send(1, OUT)],
        [send(0, IN), receive(0, OUT, SCRATCH), copy(SCRATCH, OUT)],
    ),
    "wrong only in place": (
        "rank 0, step 1 .* reads INPUT after writing OUTPUT",
        ALL_REDUCE,
        [reduce(1, IN, IN, OUT), send(1, IN)],
        [send(0, IN), reduce(0, IN, IN, OUT, incoming_first=True)],
    ),
    "deadlock only in place": (
        "deadlock.*rank 0, step 0.*rank 1, step 1",
        ALL_REDUCE,
        [send(1, IN), reduce(1, IN, IN, OUT)],
        [send(0, IN), reduce(0, IN, IN, OUT, incoming_first=True)],
    ),
    "both wait to receive": (
        "deadlock",
        ALL_REDUCE,
        [reduce(1, SCRATCH, IN, SCRATCH), send(1, SCRATCH), copy(SCRATCH, OUT)],
        [reduce(0, SCRATCH, IN, SCRATCH), send(0, SCRATCH), copy(SCRATCH, OUT)],
    ),
    "nobody receives": (
        r"rank 0, step 0 \(SEND of block 0 to rank 1\) has no matching receive",
        BROADCAST,
        [send(1, IN), copy(IN, OUT)],
        [],
    ),
    "nobody sends": (
        r"rank 1, step 0 \(RECEIVE of block 0 from rank 0\) has no matching send",
        BROADCAST,
        [copy(IN, OUT)],
        [receive(0, IN, OUT)],
    ),
    "wrong wire": (
        "rank 1, step 0 .* wire that is not the source of rank 0, step 0",
        BROADCAST,
        [send(1, IN), copy(IN, OUT)],
        [receive(0, SCRATCH, OUT)],
    ),
    "unwritten SCRATCH": (
        "rank 1, step 0 .* reads SCRATCH before any step writes",
        REDUCE,
        [reduce(1, SCRATCH, IN, OUT)],
        [send(0, SCRATCH)],
    ),
    "OUTPUT read early, right only in place": (
        "rank 0, step 0 .* reads OUTPUT before any step writes",
        BROADCAST,
        [send(1, OUT), copy(IN, OUT)],
        [receive(0, OUT, OUT)],
    ),
    "root forgets its OUTPUT": (
        "rank 0: no step writes block 0 of OUTPUT",
        BROADCAST,
        [send(1, IN)],
        [receive(0, IN, OUT)],
    ),
    "arrives twice": (
        "rank 1, step 1 .* a second time",
        BROADCAST,
        [send(1, IN), send(1, IN), copy(IN, OUT)],
        [receive(0, IN, OUT), receive(0, IN, OUT)],
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_broken_plans_are_rejected(case):
    message, *arguments = BROKEN[case]
    with pytest.raises(PlanError, match=f"plan of function .*by_hand is wrong: {message}"):
        check(*arguments)


def test_streams_keep_their_order():
    root = [send(1, IN, 0), send(1, IN, 1), copy(IN, OUT, 0), copy(IN, OUT, 1)]
    with pytest.raises(PlanError, match=r"RECEIVE of block 1 .* meets .*SEND of block 0"):
        check(BROADCAST, root, [receive(0, IN, OUT, 1), receive(0, IN, OUT, 0)], blocks=2)


def test_a_step_can_deadlock_behind_another_block_in_its_stream():
    def halves(rank):
        other = 1 - rank
        finish = [reduce(other, IN, IN, OUT, rank), send(other, OUT, rank)]
        return finish, [send(other, IN, other), receive(other, OUT, OUT, other)]

    (finish_0, help_0), (finish_1, help_1) = halves(0), halves(1)
    check(ALL_REDUCE, finish_0 + help_0, help_1 + finish_1, blocks=2)
    # Each rank queues its sum ahead of the block that the other needs for its own.
    stuck = [[help_[1], *finish, help_[0]] for finish, help_ in map(halves, (0, 1))]
    with pytest.raises(PlanError, match="deadlock"):
        check(ALL_REDUCE, *stuck, blocks=2)


def test_a_copy_can_deadlock_behind_another_copy():
    def steps(rank, own_first):
        other = 1 - rank
        copies = [copy(IN, OUT, rank), copy(SCRATCH, OUT, other)]
        ordered = copies if own_first else copies[::-1]
        return [receive(other, OUT, SCRATCH, other), *ordered, send(other, OUT, rank)]

    check(ALL_GATHER, steps(0, True), steps(1, True), blocks=2)
    with pytest.raises(PlanError, match=r"deadlock.*COPY of block 1"):
        check(ALL_GATHER, steps(0, False), steps(1, False), blocks=2)


def test_ranks_must_agree_on_the_number_of_blocks():
    with pytest.raises(PlanError, match="rank 1 has 2 blocks, but rank 0 has 1"):
        check_strategy(lambda collective, hosts, rank, root: Plan(rank + 1, ()), REDUCE, "ab")


@pytest.mark.parametrize(
    ("collective", "blocks", "step", "message"),
    [
        (ALL_REDUCE, 2, send(0, IN, 2), "block 2 is not one of the plan's blocks, 0 to 1"),
        (ALL_REDUCE, 2, send(0, IN, -1), "block -1 is not"),
        (ALL_REDUCE, 2, send(0, IN, 1.0), "block 1.0 is not"),
        (ALL_REDUCE, 1, send(3, IN), "peer 3 is not one of the ranks, 0 to 2"),
        (ALL_REDUCE, 1, send(-1, IN), "peer -1 is not"),
        (ALL_REDUCE, 1, send("0", IN), "peer '0' is not"),
        (ALL_REDUCE, 1, send(1, IN), "the rank itself"),
        (ALL_REDUCE, 1, send(None, IN), "SEND needs a peer"),
        (ALL_REDUCE, 1, send(0, None), "SEND needs a source"),
        (ALL_REDUCE, 1, send(0, 7), "source must be a Buffer, not 7"),
        (ALL_REDUCE, 1, send(0, IN)._replace(target=OUT), "SEND takes no target"),
        (ALL_REDUCE, 1, send(0, IN)._replace(action=9), "must be an Action, not 9"),
        (ALL_REDUCE, 1, receive(0, None, OUT), "RECEIVE needs a wire"),
        (ALL_REDUCE, 1, reduce(0, IN, IN, None), "REDUCE needs a target"),
        (ALL_REDUCE, 1, reduce(0, IN, IN, OUT, incoming_first=None), "True or False"),
        (ALL_REDUCE, 1, copy(IN, OUT)._replace(peer=0), "COPY takes no peer"),
        (ALL_REDUCE, 1, copy(SCRATCH, SCRATCH), "onto itself"),
        (ALL_REDUCE, 1, receive(0, IN, IN), "writes INPUT"),
        (ALL_REDUCE, 1, tuple(send(0, IN)), "expected a Step, but found tuple"),
        (BROADCAST, 1, reduce(0, IN, SCRATCH, OUT), "broadcast has nothing to reduce"),
        (BROADCAST, 1, send(0, IN), "INPUT does not hold block 0"),
        (REDUCE, 1, copy(IN, OUT), "OUTPUT does not hold block 0"),
        (REDUCE_SCATTER, 3, copy(IN, OUT, 2), "OUTPUT does not hold block 2"),
        (SCATTER, 3, send(0, IN, 1), "INPUT does not hold block 1"),
        (SCATTER, 3, send(0, OUT, 2), "OUTPUT does not hold block 2"),
        (ALL_GATHER, 3, send(0, IN, 0), "INPUT does not hold block 0"),
        (GATHER, 3, copy(IN, OUT, 1), "OUTPUT does not hold block 1"),
        (ALL_TO_ALL, 9, send(0, IN, 1), "INPUT does not hold block 1"),
        (ALL_TO_ALL, 9, receive(0, IN, OUT, 3), "OUTPUT does not hold block 3"),
        (ALL_TO_ALL, 9, receive(0, IN, SCRATCH, 2), "neither the source nor the destination"),
    ],
)
def test_one_rank_refuses_an_unsafe_step(collective, blocks, step, message):
    harmless = receive(0, IN, SCRATCH, min(1, blocks - 1))
    with pytest.raises(PlanError, match=f"^rank 1, step 1: .*{message}"):
        validate_plan(collective, Plan(blocks, (harmless, step)), size=3, rank=1, root=0)


@pytest.mark.parametrize(
    ("collective", "plan", "message"),
    [
        (ALL_REDUCE, [send(0, IN)], "expected a Plan .* found list"),
        (ALL_REDUCE, Plan(1, iter(())), "tuple of steps, but found tuple_iterator"),
        (ALL_REDUCE, Plan(0, ()), "has 0 blocks"),
        (ALL_REDUCE, Plan(1.0, ()), "has 1.0 blocks"),
        (ALL_REDUCE, Plan(2**40, ()), "all_reduce takes 1 to 1048576"),
        (GATHER, Plan(4, ()), "has 4 blocks; gather takes 3"),
        (ALL_TO_ALL, Plan(3, ()), "has 3 blocks; all_to_all takes 9"),
    ],
)
def test_one_rank_refuses_a_malformed_plan(collective, plan, message):
    with pytest.raises(PlanError, match=f"^rank 1: .*{message}"):
        validate_plan(collective, plan, size=3, rank=1, root=0)


def test_numpy_integers_and_lists_are_fine():
    root = [send(np.int64(1), IN, np.int32(0)), copy(IN, OUT)]
    steps = [root, [receive(np.int64(0), IN, OUT)]]
    check_strategy(lambda _, hosts, rank, root: Plan(np.int64(1), steps[rank]), BROADCAST, "ab")


def test_bad_arguments_are_not_blamed_on_the_plan():
    for arguments, message in [
        (("reduce", "ab", 2), "root is 2"),
        (("reduce", ""), "hosts is empty"),
        (("allreduce", "ab"), "'allreduce'"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            check_strategy("RING", *arguments)
        assert not isinstance(caught.value, PlanError)


def mutations(step, plan, size):
    """The step dropped, doubled, or with one field changed."""
    yield []
    yield [step, step]
    choices = {"block": range(plan.blocks), "peer": range(size)}
    for name in ("block", "peer", "source", "target", "wire"):
        for value in choices.get(name, Buffer):
            if getattr(step, name) not in (None, value):
                yield [step._replace(**{name: value})]


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_no_single_mutation_of_a_real_plan_passes(name):
    hosts, chance = (0, 1, 0, 2, 1), random.Random(name)
    strategy = resolve_strategy(name, len(hosts))
    for collective in Collective:
        plans = [strategy.plan(collective, hosts, rank, 0) for rank in range(len(hosts))]
        rank = chance.randrange(len(hosts))
        index = chance.randrange(len(plans[rank].steps))
        for replacement in mutations(plans[rank].steps[index], plans[rank], len(hosts)):
            steps = [list(plan.steps) for plan in plans]
            steps[rank][index : index + 1] = replacement
            with pytest.raises(PlanError):
                check(collective, *steps, blocks=plans[0].blocks)
