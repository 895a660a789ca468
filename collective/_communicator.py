"""A group of routers that make collective calls together, awaited on the routers' own loop."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from kungfu.collective import operations
from kungfu.collective._closing import BROKEN_SECONDS, finish_calls
from kungfu.collective._configuring import announce, check_tuning, switch_strategy
from kungfu.collective._joining import Joined, join
from kungfu.collective.arguments import check_addresses, check_name, check_ranks, check_timeout
from kungfu.collective.arrays import shared_array
from kungfu.collective.engine import Engine, Task
from kungfu.collective.membership import Cause
from kungfu.collective.operations import Operation, Place
from kungfu.collective.operations._signature import hash_text
from kungfu.collective.p2p import PeerCalls
from kungfu.collective.programs import Compiler, name_choice
from kungfu.collective.strategies import StrategyChoice, resolve_strategy
from kungfu.collective.strategies._tuning import Tuning
from kungfu.native import Arena, Journal, ffi, lib
from kungfu.transport import Router

P = ParamSpec("P")
T = TypeVar("T")
Awaited = Callable[Concatenate["Communicator", P], Coroutine[Any, Any, T]]

_CLOSE_SECONDS = 30.0


def _awaited(operation: Callable[Concatenate[Place, P], Operation[T]]) -> Awaited[P, T]:
    @wraps(operation)
    async def method(self: "Communicator", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._run(operation(self, *args, **options))

    return method


def _between_two(
    call: Callable[Concatenate[PeerCalls, P], Coroutine[Any, Any, T]],
) -> Awaited[P, T]:
    @wraps(call)
    async def method(self: "Communicator", /, *args: P.args, **options: P.kwargs) -> T:
        return await call(self._peer_calls, *args, **options)

    return method


class Communicator:
    """Made by `connect`. `rank` is this router's place among the `size` addresses."""

    def __init__(
        self, router: Router, addresses: list[str], joined: Joined, engine: Engine
    ) -> None:
        self.rank, self.size = joined.layout.rank, joined.layout.size
        self._router, self._addresses, self._joined, self._engine = (
            router,
            addresses,
            joined,
            engine,
        )
        self._peer_calls = PeerCalls(router, addresses, self.rank, joined.label, engine.timeout)
        self._peer_calls.stall_warning = engine.stall_warning
        self._subgroups: list[Communicator] = []
        self._closing: asyncio.Task[None] | None = None
        self._owns_routers = False
        self._journal: Journal | None = None
        self._recorders: list[Any] = []

    @classmethod
    async def connect(
        cls,
        router: Router,
        addresses: Sequence[str],
        *,
        name: str = "world",
        strategy: StrategyChoice = "AUTO",
        tuning: Tuning | None = None,
        timeout: float | None = None,
        join_timeout: float | None = None,
        stall_warning: float = 30.0,
    ) -> Self:
        """Joins the routers at `addresses`, which all make this call with the same arguments.

        `timeout` is the default deadline of calls, and by default the router's.
        """
        try:
            arena = Arena()
        except OSError:
            arena = None
        timeout = check_timeout(timeout, router.timeout)
        limits = timeout, check_timeout(join_timeout, timeout), check_timeout(stall_warning, 0)
        return await cls._connect(router, addresses, name, strategy, tuning, arena, *limits)

    @classmethod
    async def _connect(
        cls,
        router: Router,
        addresses: Sequence[str],
        name: str,
        choice: StrategyChoice,
        tuning: Tuning | None,
        arena: Arena | None,
        timeout: float,
        join_timeout: float,
        stall_warning: float,
        journal: Journal | None = None,
    ) -> Self:
        addresses = check_addresses(addresses, router.address)
        strategy, tuning = resolve_strategy(choice, len(addresses)), check_tuning(tuning)
        joined = await join(
            router,
            addresses,
            check_name(name),
            name_choice(strategy, tuning),
            arena,
            join_timeout,
            stall_warning,
        )
        membership, layout, board, doorbell, label = joined
        compiler = Compiler(layout, strategy, tuning)
        limits = {"timeout": timeout, "stall_warning": stall_warning}
        recorders = [
            journal.recorder(label, is_collective=kind) if journal else ffi.NULL
            for kind in (True, False)
        ]
        engine = Engine(
            membership, layout, compiler, board, doorbell, arena, recorders[0], **limits
        )
        engine.start(router, addresses, f"{label}/data")
        self = cls(router, addresses, joined, engine)
        self._journal, self._recorders = journal, recorders
        self._peer_calls.record_with(recorders[1])
        membership.on_cause = self._on_cause
        self._replay_causes()
        router._dependents.append(self._close_with_router)
        await self._peer_calls.start()
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: object, *rest: object) -> None:
        await self.close(timeout=None if error is None else _CLOSE_SECONDS)

    async def close(self, *, timeout: float | None = None) -> None:
        """Leaves the group and its subgroups. Other ranks can finish the calls that we finished.

        What was put must be taken within the group's timeout, or this raises. With a `timeout`,
        what is left after that long is dropped.
        """
        await self._leave(None if timeout is None else check_timeout(timeout, 0))
        if timeout is None:
            self._engine.unreported.check()

    async def new_group(self, ranks: Iterable[int], *, timeout: float | None = None) -> Self | None:
        """Every rank calls this with the same list. Those that are not in it get None."""
        members = check_ranks(ranks, self.size)
        order = await self._run(announce("new_group", str(members), timeout))
        return await self._connect_subgroup(members, order, timeout)

    async def set_strategy(
        self,
        strategy: StrategyChoice,
        *,
        tuning: Tuning | None = None,
        timeout: float | None = None,
    ) -> None:
        """Every rank calls this. It applies to the calls made after it returns."""
        await self._run(switch_strategy(self._engine, strategy, tuning, timeout))

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """An uninitialised array that this group's ranks on one host reduce with no staging."""
        return shared_array(self._engine.arena, shape, dtype)

    def on_control(self, name: str, handler: Callable[[int, bytes], Any] | None) -> None:
        """Calls `handler(rank, data)` for each `send_control` of this name."""
        self._peer_calls.on_control(name, handler)

    all_reduce = _awaited(operations.all_reduce)
    grouped_all_reduce = _awaited(operations.grouped_all_reduce)
    reduce = _awaited(operations.reduce)
    reduce_scatter = _awaited(operations.reduce_scatter)
    broadcast = _awaited(operations.broadcast)
    all_gather = _awaited(operations.all_gather)
    gather = _awaited(operations.gather)
    scatter = _awaited(operations.scatter)
    all_to_all = _awaited(operations.all_to_all)
    barrier = _awaited(operations.barrier)
    consensus = _awaited(operations.consensus)
    broadcast_object = _awaited(operations.broadcast_object)
    all_gather_object = _awaited(operations.all_gather_object)

    send = _between_two(PeerCalls.send)
    recv = _between_two(PeerCalls.recv)
    sendrecv = _between_two(PeerCalls.sendrecv)
    put = _between_two(PeerCalls.put)
    get = _between_two(PeerCalls.get)
    save = _between_two(PeerCalls.save)
    request = _between_two(PeerCalls.request)
    ping = _between_two(PeerCalls.ping)
    send_control = _between_two(PeerCalls.send_control)

    async def _run(self, operation: Operation[T]) -> T:
        task = Task(self._engine, operation)
        try:
            task.start(background=True)
            result: T = await task.wait_on_loop()
        except BaseException:
            task.abandon()
            raise
        return result

    async def _connect_subgroup(
        self, members: list[int], order: int, timeout: float | None
    ) -> Self | None:
        if self.rank not in members:
            return None
        name = f"subgroup {hash_text(self._joined.label):x}-{order}"
        engine = self._engine
        strategy = engine.compiler.strategy
        connecting = self._connect(
            self._router,
            [self._addresses[rank] for rank in members],
            name,
            # A tree is made for one set of ranks.
            strategy if strategy.size is None else "AUTO",
            engine.compiler.tuning,
            engine.arena,
            *(engine.timeout, timeout or engine.timeout, engine.stall_warning),
            self._journal,
        )
        group: Self = await engine.membership.unless_lost(asyncio.create_task(connecting), members)
        group._engine.unreported = engine.unreported
        self._subgroups = [*(old for old in self._subgroups if old._closing is None), group]
        return group

    @property
    def _is_broken(self) -> bool:
        return self._engine.is_broken

    def _late_addresses(self) -> set[str]:
        """Those that a call timed out on, here or in a subgroup."""
        history = tuple(self._joined.membership.history) + tuple(self._engine._own_causes)
        late = {self._addresses[rank] for _, cause in history for rank in cause.missing}
        return late.union(*(group._late_addresses() for group in self._subgroups))

    def _interrupt(self, lost: set[str], reason: str) -> None:
        """Ends every call now, here and in the subgroups, on the word of a higher authority."""
        if self._closing is not None:
            return
        for group in self._subgroups:
            group._interrupt(lost, reason)
        others = lost - {self._router.address}
        for rank, address in enumerate(self._addresses):
            if address in others:
                self._joined.membership.announce(Cause("lost", rank, text=reason))
        if others.isdisjoint(self._addresses):
            self._engine.give_up(Cause("failed", self.rank, text=f"stopped, since {reason}."))
        lib.kf_engine_stop(self._engine.native, 0)

    def _own_the_routers(self) -> None:
        """Declares that a rank which leaves this group takes its router with it."""
        self._owns_routers = True
        self._replay_causes()

    def _replay_causes(self) -> None:
        for _, cause in self._joined.membership.history:
            self._on_cause(cause)

    def _on_cause(self, cause: Cause) -> None:
        self._engine.stop_because_of(cause)
        if cause.kind == "left" and not cause.is_victim:
            self._peer_calls.left.add(cause.rank)
        if cause.kind == "left" and not self._owns_routers:
            self._peer_calls.note_leaver(cause.rank)
        is_gone = cause.kind == "lost" or (cause.kind == "left" and self._owns_routers)
        if is_gone and cause.rank != self.rank:
            self._router.mark_lost(self._addresses[cause.rank], cause.text or "it has left")

    async def _close_with_router(self, seconds: float) -> None:
        try:
            await self.close(timeout=seconds)
        finally:
            # Even if that was cancelled: the router is about to close our lanes.
            self._engine.halt()

    async def _leave(self, timeout: float | None) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(timeout))
        await asyncio.shield(self._closing)

    async def _close(self, timeout: float | None) -> None:
        engine, membership = self._engine, self._joined.membership
        seconds = _CLOSE_SECONDS if timeout is None else timeout
        if self._is_broken:
            timeout = seconds = min(seconds, BROKEN_SECONDS)
        subgroups = asyncio.gather(*(group._leave(timeout) for group in self._subgroups))
        try:
            await finish_calls(engine, self._peer_calls, timeout, subgroups)
            if self._is_broken:
                seconds = min(seconds, BROKEN_SECONDS)
            await self._peer_calls.close()
            await subgroups
        finally:
            membership.on_cause = lambda cause: None
            finished = engine.close()
            for task in tuple(engine.tasks):
                if task.must_finish:
                    task.poll()
            self._peer_calls.record_with(ffi.NULL)
            while self._journal is not None and self._recorders:
                self._journal.release(self._recorders.pop())
            self._joined.board.close()
            os.close(self._joined.doorbell)
            await membership.leave(finished, seconds, is_victim=engine.has_failed)
            await engine.lanes.finish(seconds)
            self._router._dependents.remove(self._close_with_router)

    def _abandon_after_fork(self) -> None:
        self._engine.abandon_after_fork()
        self._joined.board.close()
        for group in self._subgroups:
            group._abandon_after_fork()
