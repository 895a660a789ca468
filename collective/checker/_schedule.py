"""Matches sends with receives, and finds an order in which the steps of all ranks can happen.

A step waits for its `dependencies` and for the step before it in its queue. Each peer and direction
is a queue, and so are the copies. Nothing is buffered, so a send and its receive happen together.
"""

from collections import defaultdict
from collections.abc import Sequence

from kungfu.collective.checker._validation import COPY, SEND, PlanError
from kungfu.collective.strategies import Collective, Plan, Step, dependencies

RankStep = tuple[int, int, Step]  # a rank, an index into its plan, and the step there
_Stream = tuple[int | None, int | None]  # sender and receiver


def describe(rank: int, number: int, step: Step) -> str:
    direction = "to" if step.action == SEND else "from"
    peer = "" if step.peer is None else f" {direction} rank {step.peer}"
    return f"rank {rank}, step {number} ({step.action.name} of block {step.block}{peer})"


def execution_order(collective: Collective, plans: Sequence[Plan]) -> list[RankStep]:
    """The receives, reduces and copies of all ranks, in an order that needs no buffering.

    Sends are left out: a receive reads the peer's `wire` buffer at its own place in the order.
    """
    nodes: list[RankStep] = []
    waits_for: list[list[int]] = []
    sends: defaultdict[_Stream, list[int]] = defaultdict(list)
    receives: defaultdict[_Stream, list[int]] = defaultdict(list)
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
            waits_for.append(queue[-1:] + [first + other for other in earlier])
            queue.append(first + number)
            nodes.append((rank, number, step))

    for stream in sends | receives:
        sent, received = sends[stream], receives[stream]
        for send, receive in zip(sent, received, strict=False):
            sending, receiving = nodes[send][2], nodes[receive][2]
            if sending.block != receiving.block:
                raise PlanError(
                    f"{describe(*nodes[receive])} meets {describe(*nodes[send])}. "
                    "Sends and receives between two ranks match in order."
                )
            if sending.source is not receiving.wire:
                raise PlanError(
                    f"{describe(*nodes[receive])} has a wire that is not the source of "
                    f"{describe(*nodes[send])}. They must name the same buffer."
                )
            waits_for[receive] += waits_for[send]
            waits_for[send] = [receive]
        if len(sent) > len(received):
            raise PlanError(f"{describe(*nodes[sent[len(received)]])} has no matching receive.")
        if len(received) > len(sent):
            raise PlanError(f"{describe(*nodes[received[len(sent)]])} has no matching send.")

    ordered = map(nodes.__getitem__, _sort_by_waits(nodes, waits_for))
    return [operation for operation in ordered if operation[2].action is not SEND]


def _sort_by_waits(nodes: list[RankStep], waits_for: list[list[int]]) -> list[int]:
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
            shown = "; ".join(describe(*nodes[member]) for member in cycle[:8])
            more = f"; and {len(cycle) - 8} more" if len(cycle) > 8 else ""
            raise PlanError(
                "deadlock when sends wait for their receives. Each of these, or the send that "
                f"feeds it, waits for the next, and the last for the first: {shown}{more}."
            )
    return order
