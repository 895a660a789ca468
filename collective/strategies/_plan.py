"""Plans: what one rank sends, receives and reduces in one collective, as plain data.

A plan does not know sizes. It cuts the data into numbered blocks, and each step moves one block:

    collective                      blocks       INPUT holds        OUTPUT holds
    all_reduce                      any number   all                all
    reduce                          any number   all                all, on the root
    broadcast                       any number   all, on the root   all
    scan                            any number   all                all
    exclusive_scan                  any number   all                all, except on rank 0
    reduce_scatter                  size         all                block `rank`
    scatter                         size         all, on the root   block `rank`
    all_gather                      size         block `rank`       all
    gather                          size         block `rank`       all, on the root
    all_to_all (block s * size + d) size * size  those with s=rank  those with d=rank

The rules that the executor follows:

- INPUT is never written. SCRATCH has room for any block, and is where partial results belong: it
  is float32 when the data is float16 or bfloat16.
- OUTPUT takes finished values only. Writing it from anything but an OUTPUT divides an average and
  rounds to the data's type.
- Sends to one peer happen in the plan's order. So do receives from one peer, and so do copies.
  Nothing else orders steps but `dependencies`. A send may wait until the peer receives.
- In an all_to_all, a rank handles only blocks that it is the source or destination of.
"""

from collections.abc import Callable
from enum import IntEnum, StrEnum
from typing import NamedTuple


class Collective(StrEnum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    REDUCE_SCATTER = "reduce_scatter"
    SCATTER = "scatter"
    ALL_GATHER = "all_gather"
    GATHER = "gather"
    ALL_TO_ALL = "all_to_all"
    SCAN = "scan"
    EXCLUSIVE_SCAN = "exclusive_scan"

    @property
    def is_scan(self) -> bool:
        return self in (Collective.SCAN, Collective.EXCLUSIVE_SCAN)

    @property
    def is_reducing(self) -> bool:
        others = Collective.ALL_REDUCE, Collective.REDUCE, Collective.REDUCE_SCATTER
        return self.is_scan or self in others

    @property
    def is_elementwise(self) -> bool:
        """Whether output has the input's shape, so that it may run in place, in any blocks."""
        others = Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST
        return self.is_scan or self in others

    def contributors(self, size: int, rank: int) -> int:
        """How many ranks, counting from rank 0, have a part in the reduction that `rank` gets."""
        return rank + (self == Collective.SCAN) if self.is_scan else size


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Action(IntEnum):
    SEND = 0  # source -> peer
    RECEIVE = 1  # peer -> target
    REDUCE = 2  # source combined with what the peer sent -> target
    COPY = 3  # source -> target


class Step(NamedTuple):
    action: Action
    block: int
    peer: int | None = None
    source: Buffer | None = None
    target: Buffer | None = None
    # The buffer that the peer sends from, which fixes the type on the wire.
    wire: Buffer | None = None
    # Operand order. Two ranks that both compute a value must agree on it to get the same bits.
    incoming_first: bool = False


class Plan(NamedTuple):
    blocks: int
    steps: tuple[Step, ...]


# (collective, the host number of every rank, rank, root) -> that rank's plan.
# Hosts are numbered from 0 in order of first appearance; a host's ranks need not be adjacent.
PlanFunction = Callable[[Collective, tuple[int, ...], int, int], Plan]


def dependencies(collective: Collective, plan: Plan) -> list[tuple[int, ...]]:
    """For each step, the earlier steps that must be done with an element before it may touch it."""
    may_alias = collective.is_elementwise
    writer: dict[tuple[int, Buffer], int] = {}
    readers: dict[tuple[int, Buffer], list[int]] = {}

    def place(block: int, buffer: Buffer) -> tuple[int, Buffer]:
        return block, Buffer.OUTPUT if may_alias and buffer == Buffer.INPUT else buffer

    result = []
    for index, step in enumerate(plan.steps):
        earlier = set()
        if step.source is not None:
            read = place(step.block, step.source)
            earlier.add(writer.get(read, index))
            readers.setdefault(read, []).append(index)
        if step.target is not None:
            written = place(step.block, step.target)
            earlier.add(writer.get(written, index))
            earlier.update(readers.pop(written, ()))
            writer[written] = index
        result.append(tuple(sorted(earlier - {index})))
    return result
