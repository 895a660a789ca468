"""Chooses how a call runs, from its signature, the hosts and the strategy alone."""

from dataclasses import astuple
from functools import lru_cache, partial

from kungfu.collective import strategies
from kungfu.collective.checker import check_strategy, validate_plan
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Signature, hash_text
from kungfu.collective.programs._blocks import Extent
from kungfu.collective.programs._nccl import NcclProgram, suits_nccl
from kungfu.collective.programs._program import Program
from kungfu.collective.programs._stages import StageBuilder
from kungfu.collective.strategies import Collective, Plan, Strategy, Tuning
from kungfu.native import lib

# A model's distinct shapes fit many times over, and ever-changing ones cannot fill memory.
_PROGRAMS_KEPT = 1024
# Moving data as a reduction copies whole frames, one after the other, so it pays only when tiny.
_GATHERING_PENALTY = 8
# Between hosts, each hop carries the whole frame, where a plan would send a few of its blocks.
_BLOCKWISE_PENALTY = 4
# Each takes a lane to every other.
_MOST_DIRECT_HOSTS = 32
# Streams that share a link fill it less well than the ring's one. So they pay only while a host's
# share would cross a link of this many bytes a second within a round trip.
_SLOW_LINK = 12.5e6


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
        is_auto = self.strategy.name == "AUTO"
        if self._is_compressed(signature):
            plans = partial(self._plan, strategies.compressed)
            StageBuilder(program, extent, layout, plans, layout.most_members > 1, True).build()
        elif is_auto and self._is_small(extent):
            self._add_inline_payload(program, extent)
        else:
            plans = partial(self._plan, self._auto_strategy(extent) if is_auto else self.strategy)
            use_boards = is_auto and layout.most_members > 1 and not collective.is_scan
            StageBuilder(program, extent, layout, plans, use_boards).build()
        return program

    def _compile_for_nccl(self, signature: Signature) -> NcclProgram | None:
        is_auto = self.strategy.name == "AUTO"
        if is_auto and suits_nccl(signature) and not self._is_compressed(signature):
            return NcclProgram(signature, self._layout.size, self._layout.rank)
        return None

    def _prove(self, collective: Collective, root: int) -> str:
        """Checks a user's plans, and fingerprints them: ranks may not run the same code."""
        hosts = self._layout.hosts
        check_strategy(self.strategy, collective, hosts, root)
        plans = [self.strategy.plan(collective, hosts, rank, root) for rank in range(len(hosts))]
        return f"plans {hash_text(repr(plans)):016x}"

    def _is_compressed(self, signature: Signature) -> bool:
        """Within one host, and in a call that is bound by latency, rounding would gain nothing."""
        layout = self._layout
        if signature.compression is None or len(set(layout.hosts)) == 1:
            return False
        return not self._is_small(Extent(signature, layout.size, layout.rank))

    def _is_small(self, extent: Extent) -> bool:
        layout, collective = self._layout, extent.collective
        if layout.size == 1 or collective == Collective.ALL_TO_ALL or collective.is_scan:
            return False
        frame_bytes = extent.total * lib.kf_type_size(lib.kf_partial_type(extent.type))
        local_bytes, network_bytes = strategies.small_call_bytes(
            frame_bytes, len(layout.boards), layout.most_members
        )
        if not collective.is_reducing:
            local_bytes *= _GATHERING_PENALTY
        if not collective.is_elementwise:
            network_bytes *= _BLOCKWISE_PENALTY
        return bool(
            frame_bytes <= lib.KF_MAX_INLINE_BYTES
            and local_bytes <= self.tuning.local_small_bytes
            and network_bytes <= self.tuning.network_small_bytes
        )

    def _auto_strategy(self, extent: Extent) -> Strategy:
        hosts, nbytes = len(self._layout.boards), extent.total * extent.unit_bytes
        if not self.tuning.takes_ring(extent.collective, nbytes, hosts, self._layout.size):
            return strategies.auto_medium
        is_brief = nbytes <= hosts * self._layout.round_trip * _SLOW_LINK
        is_direct = is_brief and 2 < hosts <= _MOST_DIRECT_HOSTS
        return strategies.auto_distant if is_direct else self.strategy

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
