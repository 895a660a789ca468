"""Compiles signatures into programs, and caches them."""

from dataclasses import astuple
from functools import lru_cache, partial

from kungfu.collective.checker import check_strategy, validate_plan
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Signature, hash_text
from kungfu.collective.programs._blocks import Extent
from kungfu.collective.programs._choice import Choice, Scheme, choose
from kungfu.collective.programs._nccl import NcclProgram, suits_nccl
from kungfu.collective.programs._program import Program
from kungfu.collective.programs._stages import StageBuilder
from kungfu.collective.strategies import Collective, Plan, Strategy, Tuning

# A model's distinct shapes fit many times over, and ever-changing ones cannot fill memory.
_PROGRAMS_KEPT = 1024


def strategy_label(strategy: Strategy, tuning: Tuning) -> str:
    """Names a strategy and its tuning, for ranks to check that theirs are the same."""
    # Under any strategy, the tuning decides which calls are too small to compress.
    return strategy.name if tuning == Tuning() else f"{strategy.name} tuned to {astuple(tuning)}"


class Compiler:
    """Compiles signatures for one group and strategy. Both kinds of program are cached."""

    def __init__(self, layout: RankLayout, strategy: Strategy, tuning: Tuning) -> None:
        self.strategy = strategy
        self.tuning = tuning
        self._layout = layout
        self._name = strategy_label(strategy, tuning)
        self._plan = lru_cache(maxsize=64)(_valid_plan)
        self._proof = lru_cache(maxsize=64)(self._prove)
        self.program = lru_cache(maxsize=_PROGRAMS_KEPT)(self._compile)
        self.nccl_program = lru_cache(maxsize=_PROGRAMS_KEPT)(self._compile_for_nccl)

    def _compile(self, signature: Signature) -> Program:
        layout, collective, name = self._layout, signature.collective, self._name
        if collective is None:
            # So that ranks whose strategies have come apart can still agree on a new one.
            return Program(signature.digest(""), signature.description(name), signature.label())
        if self.strategy.name.startswith("function "):
            name = f"{name} ({self._proof(collective, signature.root or 0)})"
        program = Program(signature.digest(name), signature.description(name), signature.label())
        extent = Extent(signature, layout.size, layout.rank)
        program.native.input_bytes = extent.input * extent.unit_bytes
        program.native.output_bytes = extent.output * extent.unit_bytes
        program.native.may_run_in_place = collective.is_elementwise
        program.input_rows, program.output_rows = extent.input_rows, extent.output_rows
        if (choice := self._choose(signature, extent)).scheme is Scheme.INLINE:
            self._add_inline_payload(program, extent)
        else:
            plans = partial(self._plan, choice.strategy)
            StageBuilder(program, extent, layout, plans, choice).build()
        return program

    def _compile_for_nccl(self, signature: Signature) -> NcclProgram | None:
        place = self._layout.size, self._layout.rank
        if self.strategy.name != "AUTO" or not suits_nccl(signature):
            return None
        if self._choose(signature, Extent(signature, *place)).is_compressed:
            return None
        return NcclProgram(signature, *place)

    def _choose(self, signature: Signature, extent: Extent) -> Choice:
        may_compress = signature.compression is not None
        return choose(extent, self._layout, self.strategy, self.tuning, may_compress=may_compress)

    def _prove(self, collective: Collective, root: int) -> str:
        """Checks a user's plans, and fingerprints them: ranks may not run the same code."""
        hosts = self._layout.hosts
        check_strategy(self.strategy, collective, hosts, root)
        plans = [self.strategy.plan(collective, hosts, rank, root) for rank in range(len(hosts))]
        return f"plans {hash_text(repr(plans)):016x}"

    def _add_inline_payload(self, program: Program, extent: Extent) -> None:
        own = extent.blocks[0 if extent.collective.is_elementwise else self._layout.rank]
        program.native.inline_payload = {
            "count": extent.total,
            "type": extent.type,
            "op": extent.op,
            "divisor": extent.divisor,
            # The frame is the larger of the two arrays, and the smaller is our block in it.
            "send": (own.output, extent.input),
            "receive": (own.input, extent.output),
        }


def _valid_plan(
    strategy: Strategy, collective: Collective, hosts: tuple[int, ...], rank: int, root: int
) -> Plan:
    plan = strategy.plan(collective, hosts, rank, root)
    validate_plan(collective, plan, len(hosts), rank, root)
    return plan
