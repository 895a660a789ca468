"""Where each of a collective's blocks lies in one rank's arrays."""

from itertools import accumulate
from math import prod
from typing import NamedTuple

from kungfu.collective.operations import Signature
from kungfu.collective.strategies import Collective
from kungfu.native import OP_CODES, lib

# Keeps slices on cache lines, so that two ranks never write the same one.
ALIGNMENT = 64


class Block(NamedTuple):
    length: int
    input: int
    output: int


Blocks = dict[int, Block]


def slices(count: int, parts: int, alignment: int = ALIGNMENT) -> Blocks:
    """An elementwise collective's array, in nearly equal parts."""
    units = -(-count // alignment)
    bounds = [min(count, units * part // parts * alignment) for part in range(parts + 1)]
    return {
        part: Block(bounds[part + 1] - bounds[part], bounds[part], bounds[part])
        for part in range(parts)
    }


def cropped(blocks: Blocks, start: int, length: int) -> Blocks:
    """What is left of each block from `start` on, up to `length`. Offsets count from `start`."""
    return {
        number: block._replace(length=max(0, min(length, block.length - start)))
        for number, block in blocks.items()
    }


def shifted(blocks: Blocks, inputs: int, outputs: int) -> Blocks:
    return {
        number: Block(block.length, block.input + inputs, block.output + outputs)
        for number, block in blocks.items()
    }


class Extent:
    """A call's data on one rank, in units: elements if it reduces, and otherwise bytes."""

    def __init__(self, signature: Signature, size: int, rank: int) -> None:
        collective, rows = signature.collective, signature.rows
        assert collective is not None
        self.collective, self.root = collective, signature.root or 0
        # For the C kernels. Data that only moves is bytes.
        self.type, self.op = lib.KF_UINT8, lib.KF_MAX
        if signature.op is not None and signature.dtype.code is not None:
            self.type, self.op = signature.dtype.code, OP_CODES[signature.op]
        contributors = collective.contributors(size, rank)
        self.divisor = max(contributors, 1) if signature.op == "avg" else 1
        self.unit_bytes = signature.dtype.itemsize if collective.is_reducing else 1
        self.partial_bytes: int = lib.kf_type_size(lib.kf_partial_type(self.type))
        units = prod(signature.shape) * signature.dtype.itemsize // self.unit_bytes
        if rows is not None:
            counts = [row * units for row in rows]
        elif collective.is_elementwise:
            counts = [units]
        elif collective in (Collective.ALL_GATHER, Collective.GATHER):
            counts = [units] * size
        else:
            counts = [units // size] * size
        self.total, self.longest = sum(counts), max(counts)
        self.is_even = self.longest == min(counts)
        self.input_rows = self.output_rows = 1
        starts = [0, *accumulate(counts)]

        if collective.is_elementwise:
            self.blocks = {0: Block(units, 0, 0)}
            self.input, self.output = units, units if contributors else 0
        elif collective == Collective.ALL_TO_ALL:
            sent = counts if rows is None else counts[rank * size : (rank + 1) * size]
            received = counts if rows is None else counts[rank::size]
            inputs, outputs = [0, *accumulate(sent)], [0, *accumulate(received)]
            self.blocks = {}
            for peer in range(size):
                self.blocks[rank * size + peer] = Block(sent[peer], inputs[peer], outputs[peer])
                self.blocks[peer * size + rank] = Block(received[peer], inputs[peer], outputs[peer])
            self.input, self.output = inputs[-1], outputs[-1]
            self.input_rows = self.output_rows = size
        elif collective in (Collective.ALL_GATHER, Collective.GATHER):
            self.blocks = {peer: Block(counts[peer], 0, starts[peer]) for peer in range(size)}
            self.input, self.output, self.output_rows = counts[rank], self.total, size
        else:
            self.blocks = {peer: Block(counts[peer], starts[peer], 0) for peer in range(size)}
            self.input, self.output, self.input_rows = self.total, counts[rank], size

        if not self.is_even:
            self.input_rows = self.output_rows = 1
        if rank != signature.root:
            if collective in (Collective.BROADCAST, Collective.SCATTER):
                self.input = 0
            elif collective in (Collective.REDUCE, Collective.GATHER):
                self.output = 0
