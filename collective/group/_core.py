"""One rank's part in a group, from connecting to closing."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from kungfu.collective._errors import PeerLostError
from kungfu.collective.arguments import as_integer, check_addresses, check_name, check_ranks
from kungfu.collective.engine import Engine, NcclCalls
from kungfu.collective.group._closing import BROKEN_SECONDS, finish_calls
from kungfu.collective.group._joining import GroupOptions, JoinResult, give_up_joining, join
from kungfu.collective.membership import Cause
from kungfu.collective.operations import EngineRequest, Operation, Signature, hash_text
from kungfu.collective.p2p import PeerCalls
from kungfu.collective.programs import Compiler, strategy_label
from kungfu.collective.strategies import Collective, StrategyChoice, Tuning, resolve_strategy
from kungfu.native import KungFuError, ffi, lib
from kungfu.native.formatting import brief
from kungfu.native.limits import can_open, explain_open_files, explain_shortage, open_file_limit
from kungfu.transport import Router
from kungfu.transport.arrays import read_array, update_array
from kungfu.transport.routing import close_hooks, is_encrypted, link_timeout_of

CLOSE_SECONDS = 30.0
_LIMITS = 2**32  # Above any limit on open files.
# Its members, as ranks of its parent, and its name.
Subgroup = tuple[list[int], str]


class GroupCore:
    """Owns a group's membership, engine, peer-to-peer calls and subgroups.

    It belongs to the router's loop. Its operations, and the methods that say so, suit any thread.
    """

    def __init__(self, joined: JoinResult, compiler: Compiler, options: GroupOptions) -> None:
        journal, timeout, stall_warning = options.journal, options.timeout, options.stall_warning
        self._membership, self.layout, self.board, self._label = joined
        rank = self.layout.rank
        self.router = router = self._membership.router
        self.addresses = addresses = self._membership.addresses
        # These ranks' numbers in the world. `on_peer_lost` takes such numbers.
        self.world_ranks = tuple(range(self.layout.size))
        self.on_peer_lost: Callable[[list[int]], None] = lambda world_ranks: None
        self._subgroups: list[GroupCore] = []
        self._closing: asyncio.Task[None] | None = None
        self._journal, self._owns_routers = journal, options.owns_routers
        self._recorders = [
            journal.recorder(self._label, is_collective=kind) if journal else ffi.NULL
            for kind in (True, False)
        ]
        parts = self._membership, self.layout, compiler, self.board, options.arena
        nccl = NcclCalls(self.layout, self._label, is_encrypted=is_encrypted(router))
        self.engine = engine = Engine(
            *parts, self._recorders[0], nccl, timeout=timeout, stall_warning=stall_warning
        )
        engine.on_peer_lost = self._report_lost
        engine.start(f"{self._label}/data")
        self.peer_calls = calls = PeerCalls(
            *(router, addresses, rank, self._label, timeout, stall_warning, self._recorders[1]),
            is_oversubscribed=self.layout.is_oversubscribed,
        )
        calls.open.on_raised = self.note_raised
        calls.open.on_failure = lambda *failure: engine.unreported.note_failure(*failure)
        self._membership.on_cause = self._on_cause
        for _, cause in self._membership.history:
            self._on_cause(cause)
        close_hooks(router).append(self._close_with_router)

    @classmethod
    async def connect(
        cls, router: Router, addresses: Sequence[str], name: str, options: GroupOptions
    ) -> Self:
        """Forms the group of the routers at `addresses`, which all make this call."""
        addresses = check_addresses(addresses, router.address)
        choice = resolve_strategy(options.strategy, len(addresses)), _check_tuning(options.tuning)
        label, joined = strategy_label(*choice), None
        try:
            joined = await join(router, addresses, check_name(name), label, options)
            return cls(joined, Compiler(joined.layout, *choice), options)
        except (OSError, MemoryError) as error:
            if joined is not None:
                await give_up_joining(joined.membership, joined.board, error)
            if (reason := explain_shortage(error)) is None:
                raise
            raise KungFuError(f"{router.address} cannot join {name!r}: {reason}") from error

    @property
    def is_closing(self) -> bool:
        """Whether closing has begun, or ended. For any thread."""
        return self._closing is not None

    @property
    def collective_bytes(self) -> int:
        """The size of all collectives' inputs so far, or 0 with no journal. For any thread."""
        recorder = self._recorders[0] if self._recorders else None
        return int(recorder.track.bytes) if recorder else 0

    def agree_on_subgroup(self, ranks: Iterable[int], timeout: float | None) -> Operation[Subgroup]:
        """The first half of `new_group`: checks that all passed the same list, and names it."""
        members = check_ranks(ranks, self.layout.size)
        view = update_array(short := np.array(self._rank_if_short(self.layout.rank in members)))
        signature = Signature(
            "new_group", Collective.ALL_REDUCE, view.dtype, op="max", detail=str(members)
        )
        order = yield EngineRequest(signature, view, view, timeout=timeout)
        _refuse_if_short("new_group", *divmod(int(short), _LIMITS))
        return members, f"subgroup {hash_text(self._label):x}-{order}"

    def agree_on_split(self, color: Any, key: Any, timeout: float | None) -> Operation[Subgroup]:
        """The first half of `split`: finds the ranks of this one's color, in order."""
        own = [0, 0] if color is None else [1, _check_int64(color, "color", "an integer or None")]
        row = [*own, _check_int64(key, "key", "an integer"), self._rank_if_short(color is not None)]
        source, table = (
            read_array(np.array(row, np.int64)),
            np.empty((self.layout.size, 4), np.int64),
        )
        signature = Signature(
            "split", Collective.ALL_GATHER, source.dtype, source.shape, detail="a color"
        )
        order = yield EngineRequest(signature, source, update_array(table), timeout=timeout)
        _refuse_if_short("split", *divmod(int(table[:, 3].max()), _LIMITS))
        alike = [(row[2], rank) for rank, row in enumerate(table.tolist()) if row[:2] == own]
        members = [] if color is None else [rank for _, rank in sorted(alike)]
        return members, f"subgroup {hash_text(self._label):x}-{order}-{own[1]}"

    async def connect_subgroup(self, ranks: list[int], name: str, timeout: float | None) -> Self:
        """The second half of `new_group` and `split`, for the members."""
        engine, strategy = self.engine, self.engine.compiler.strategy
        options = GroupOptions(
            # A tree is made for one set of ranks.
            strategy=strategy if strategy.size is None else "AUTO",
            tuning=engine.compiler.tuning,
            arena=engine.arena,
            timeout=engine.timeout,
            join_timeout=timeout or engine.timeout,
            stall_warning=engine.stall_warning,
            journal=self._journal,
        )
        addresses = [self.addresses[rank] for rank in ranks]

        async def connect() -> Self:
            try:
                return await self.connect(self.router, addresses, name, options)
            except KungFuError as error:
                # The call is this group's, and a launcher takes its word for who is at fault.
                error.ranks = tuple(sorted(ranks[rank] for rank in error.ranks))
                raise

        group: Self = await self._membership.unless_lost(asyncio.create_task(connect()), ranks)
        group.world_ranks = tuple(self.world_ranks[rank] for rank in ranks)
        group.on_peer_lost, group.engine.unreported = self.on_peer_lost, engine.unreported
        self._subgroups = [*(old for old in self._subgroups if not old.is_closing), group]
        return group

    def set_strategy(
        self, choice: StrategyChoice, tuning: Tuning | None, timeout: float | None
    ) -> Operation[None]:
        """Checks that every rank has chosen the same, and uses that for later calls."""
        engine, strategy = self.engine, resolve_strategy(choice, self.layout.size)
        tuning = engine.compiler.tuning if tuning is None else _check_tuning(tuning)
        signature = Signature("set_strategy", detail=strategy_label(strategy, tuning))
        yield EngineRequest(signature, timeout=timeout)
        engine.compiler = Compiler(self.layout, strategy, tuning)
        engine.shortcuts.clear()

    def set_timeout(self, seconds: float) -> None:
        """Sets the default timeout of later calls. For any thread."""
        self.engine.timeout = self.peer_calls.open.timeout = seconds

    def note_raised(self, error: Exception) -> None:
        """Notes that the script got `error` from a call outside the engine. For any thread."""
        if isinstance(error, KungFuError):
            self.engine.unreported.note_raised()
        if isinstance(error, PeerLostError):
            self._report_lost(error.ranks)

    def timed_out_addresses(self) -> set[str]:
        """The ranks that a call timed out on, here or in a subgroup. For any thread."""
        history = self.engine.causes()
        late = {self.addresses[rank] for _, cause in history for rank in cause.missing}
        return late.union(*(group.timed_out_addresses() for group in self._subgroups))

    def interrupt(self, lost: set[str], reason: str) -> None:
        """Fails every call now, here and in the subgroups, and takes `lost` addresses for dead."""
        if self.is_closing:
            return
        for group in self._subgroups:
            group.interrupt(lost, reason)
        others = lost - {self.router.address}
        for rank, address in enumerate(self.addresses):
            if address in others:
                self._membership.announce(Cause("lost", rank, text=reason))
        if others.isdisjoint(self.addresses):
            self.engine.give_up(Cause("failed", self.layout.rank, text=f"stopped, since {reason}."))
        lib.kf_engine_stop(self.engine.native, 0)

    async def close(self, timeout: float | None) -> None:
        """Leaves the group and its subgroups. Closing goes on if the caller is cancelled."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(timeout))
        await asyncio.shield(self._closing)

    def abandon_after_fork(self) -> None:
        """In a forked child, lets go of the group without disturbing the parent's."""
        self.engine.abandon_after_fork()
        self.board.stop_sharing()
        for group in self._subgroups:
            group.abandon_after_fork()

    def _rank_if_short(self, is_member: bool) -> int:
        """-1, or this rank and its limit as one number if it lacks descriptors for a subgroup.

        Ranks agree on this first. One that ran out halfway could not tell the others, and would
        break the parent.
        """
        # While joining: three for each local rank, the neighbours' lanes, and some to spare.
        needed = 3 * len(self.layout.members) + 3 * self.layout.size.bit_length() + 8
        if not is_member or can_open(needed):
            return -1
        return self.layout.rank * _LIMITS + open_file_limit()

    def _report_lost(self, ranks: Iterable[int]) -> None:
        self.on_peer_lost([self.world_ranks[rank] for rank in ranks])

    def _on_cause(self, cause: Cause) -> None:
        self.engine.stop_because_of(cause)
        if cause.kind in ("left", "lost") and cause.rank != self.layout.rank:
            self.peer_calls.note_departure(
                cause.rank,
                is_lost=cause.kind == "lost" or cause.is_victim,
                keeps_router=cause.kind == "left" and not self._owns_routers,
            )
        is_gone = cause.kind == "lost" or (cause.kind == "left" and self._owns_routers)
        if is_gone and cause.rank != self.layout.rank:
            self.peer_calls.members.mark_lost(cause.rank, cause.text or "it has left")

    async def _close_with_router(self, seconds: float) -> None:
        try:
            await self.close(seconds)
        finally:
            # Even if that was cancelled: the router is about to close our lanes.
            self.engine.halt()

    async def _close(self, timeout: float | None) -> None:
        engine, membership = self.engine, self._membership
        # The goodbye and the last bytes must outlast an outage too.
        seconds = max(CLOSE_SECONDS, link_timeout_of(self.router)) if timeout is None else timeout
        if engine.is_broken:
            timeout = seconds = min(seconds, BROKEN_SECONDS)
        subgroups = asyncio.gather(*(group.close(timeout) for group in self._subgroups))
        try:
            await finish_calls(engine, self.peer_calls, timeout, subgroups)
            if engine.is_broken:
                seconds = min(seconds, BROKEN_SECONDS)
            self.peer_calls.close()
            await subgroups
        finally:
            if engine.nccl.may_yet_finish:
                # Its peers must know that its kernels are aborted, and theirs with them.
                text = "left before its GPU had finished its calls."
                membership.announce(Cause("failed", self.layout.rank, text=text))
            membership.on_cause = lambda cause: None
            finished = engine.close()
            for task in tuple(engine.tasks.all):
                if task.must_finish:
                    task.done()
            while self._journal is not None and self._recorders:
                self._journal.release(self._recorders.pop())
            self.board.close()
            await membership.leave(finished, seconds, is_victim=engine.has_failed)
            await engine.lanes.finish(seconds)
            await engine.nccl.close()
            close_hooks(self.router).remove(self._close_with_router)


def _refuse_if_short(call: str, rank: int, limit: int) -> None:
    """Raises alike on every rank, so that the parent group stays usable."""
    if rank >= 0:
        raise KungFuError(f"{call} failed on rank {rank}: {explain_open_files(limit)}.")


def _check_int64(value: Any, what: str, expected: str) -> int:
    number = int(value) if isinstance(value, bool | np.bool_) else as_integer(value, what, expected)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} must fit in a signed 64-bit integer, but is {number}")
    return number


def _check_tuning(tuning: Tuning | None) -> Tuning:
    if not isinstance(tuning, Tuning | None):
        raise TypeError(f"tuning is a Tuning, as from Tuning.load(path), not {brief(tuning)}")
    return tuning or Tuning()
