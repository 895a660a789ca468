"""A group as a blocking script sees it: every call in a blocking and a handle form."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from numpy import empty, ndarray

from kungfu._core._exit import closing_timeout
from kungfu._core._handle import CollectiveHandle, Handle, PeerHandle
from kungfu._core._queue import Queue
from kungfu._core._session import Session
from kungfu.collective import Communicator, PeerLostError, Tuning, operations
from kungfu.collective._configuring import announce, switch_strategy
from kungfu.collective.arguments import check_rank, check_ranks
from kungfu.collective.engine import (
    FORKED,
    HAVE_SHORTCUTS,
    Engine,
    Task,
    run_and_learn,
    run_blocking,
)
from kungfu.collective.operations import Operation, Place
from kungfu.collective.p2p import PeerCalls
from kungfu.collective.strategies import StrategyChoice
from kungfu.native import KungFuError, repeat_call

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate["Group", P], T]

_NO_DATA = empty(0)


def _both_forms(
    operation: Callable[Concatenate[Place, P], Operation[T]],
) -> tuple[Method[P, T], Method[P, Handle[T]]]:
    has_shortcut = operation in HAVE_SHORTCUTS

    @wraps(operation)
    def blocking(self: "Group", /, *args: P.args, **options: P.kwargs) -> Any:
        engine = self._engine
        if has_shortcut and len(args) == 1 and type(x := args[0]) is ndarray:
            if "name" not in options and "timeout" not in options and "splits" not in options:
                out = options.pop("out", None)
                tag = (operation, *options.items())
                if (result := repeat_call(engine.shortcuts, tag, x, out)) is not None:
                    return result
                options["out"] = out
                return run_and_learn(
                    engine, operation(engine.layout, *args, **options), tag, x, out
                )
        return run_blocking(engine, operation(engine.layout, *args, **options))

    @wraps(operation)
    def in_background(self: "Group", /, *args: P.args, **options: P.kwargs) -> Handle[T]:
        engine = self._engine
        task = Task(engine, operation(engine.layout, *args, **options))
        # Made first, so that an interrupt cannot leave a task with no owner.
        handle: Handle[T] = CollectiveHandle(task)
        task.start(background=True)
        return handle

    return blocking, in_background


def _both_peer_forms(
    call: Callable[Concatenate[PeerCalls, P], Coroutine[Any, Any, T]],
) -> tuple[Method[P, T], Method[P, Handle[T]]]:
    @wraps(call)
    def blocking(self: "Group", /, *args: P.args, **options: P.kwargs) -> T:
        return self._on_loop(call(self._communicator._peer_calls, *args, **options))

    @wraps(call)
    def in_background(self: "Group", /, *args: P.args, **options: P.kwargs) -> Handle[T]:
        return self._start(call(self._communicator._peer_calls, *args, **options))

    return blocking, in_background


class Group:
    """Some of the job's ranks. Ranks and roots in its calls count from 0 within it.

    On a rank that is not a member it is false, `rank()` is -1, and its calls raise.
    """

    _engine: Engine

    def __init__(self, session: Session, ranks: list[int], member: Communicator | None) -> None:
        self.ranks = tuple(ranks)  # in the whole job
        self._session, self._member = session, member
        self._queue_counts: Counter[tuple[int, int]] = Counter()
        if member is not None:
            self._engine = member._engine
            self._engine.on_peer_lost = self._report_lost

    def __bool__(self) -> bool:
        return self._member is not None

    def __repr__(self) -> str:
        return f"<Group of ranks {list(self.ranks)}>"

    def rank(self) -> int:
        """This process's number, from 0."""
        return -1 if self._member is None else self._member.rank

    def size(self) -> int:
        """The number of ranks."""
        return len(self.ranks)

    def local_rank(self) -> int:
        """This process's number among the ranks on its host."""
        layout = self._engine.layout
        return layout.hosts[: layout.rank].count(layout.hosts[layout.rank])

    def local_size(self) -> int:
        """The number of ranks on this host."""
        layout = self._engine.layout
        return layout.hosts.count(layout.hosts[layout.rank])

    def all_reduce(
        self,
        x: Any,
        *,
        op: str = "sum",
        out: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Gives every rank the sum, avg, min, max or prod of all `x`. `out=x` works in place."""
        if type(x) is ndarray and name is None and timeout is None:
            engine = self._engine
            if (result := repeat_call(engine.shortcuts, op, x, out)) is not None:
                return result
            operation = operations.all_reduce(engine.layout, x, op=op, out=out)
            return run_and_learn(engine, operation, op, x, out)
        return self._all_reduce(x, op=op, out=out, name=name, timeout=timeout)

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """Returns once every rank has called it."""
        engine = self._engine
        if name is not None or timeout is not None:
            self._barrier(name=name, timeout=timeout)
        elif repeat_call(engine.shortcuts, operations.barrier, _NO_DATA, _NO_DATA) is None:
            operation = operations.barrier(engine.layout)
            run_and_learn(engine, operation, operations.barrier, _NO_DATA, _NO_DATA)

    def new_group(self, ranks: Iterable[int], *, timeout: float | None = None) -> "Group":
        """Every rank calls this with the same list, whose order gives the new group's ranks."""
        members = check_ranks(ranks, self.size())
        order = run_blocking(self._engine, announce("new_group", str(members), timeout))
        member = self._on_loop(self._communicator._connect_subgroup(members, order, timeout))
        kind = _Outsider if member is None else Group
        return kind(self._session, [self.ranks[rank] for rank in members], member)

    def set_strategy(
        self,
        strategy: StrategyChoice,
        *,
        tuning: Tuning | None = None,
        timeout: float | None = None,
    ) -> None:
        """Every rank calls this with the same name, list of parents or plan function."""
        run_blocking(self._engine, switch_strategy(self._engine, strategy, tuning, timeout))

    def new_queue(self, src: int, dst: int) -> Queue | None:
        """A FIFO from `src` to `dst`, or None on other ranks. The two pair theirs up in order."""
        pair = check_rank(src, self.size(), "src"), check_rank(dst, self.size(), "dst")
        if self.rank() not in pair:
            return None
        self._queue_counts[pair] += 1
        return Queue(self, *pair, self._queue_counts[pair])

    def on_control(self, name: str, handler: Callable[[int, bytes], Any] | None) -> None:
        """Calls `handler(rank, data)` on the router's thread for each `send_control` of `name`."""
        self._communicator.on_control(name, handler)

    def close(self) -> None:
        """Frees a subgroup's connections and memory. `kf.shutdown()` closes all that are left."""
        if self._member is not None and self._member._closing is None:
            self._on_loop(self._communicator._leave(closing_timeout()))

    _all_reduce, all_reduce_async = _both_forms(operations.all_reduce)
    grouped_all_reduce, grouped_all_reduce_async = _both_forms(operations.grouped_all_reduce)
    reduce, reduce_async = _both_forms(operations.reduce)
    reduce_scatter, reduce_scatter_async = _both_forms(operations.reduce_scatter)
    broadcast, broadcast_async = _both_forms(operations.broadcast)
    all_gather, all_gather_async = _both_forms(operations.all_gather)
    gather, gather_async = _both_forms(operations.gather)
    scatter, scatter_async = _both_forms(operations.scatter)
    all_to_all, all_to_all_async = _both_forms(operations.all_to_all)
    _barrier, barrier_async = _both_forms(operations.barrier)
    consensus, consensus_async = _both_forms(operations.consensus)
    broadcast_object, broadcast_object_async = _both_forms(operations.broadcast_object)
    all_gather_object, all_gather_object_async = _both_forms(operations.all_gather_object)

    send, send_async = _both_peer_forms(PeerCalls.send)
    recv, recv_async = _both_peer_forms(PeerCalls.recv)
    sendrecv, sendrecv_async = _both_peer_forms(PeerCalls.sendrecv)
    put, put_async = _both_peer_forms(PeerCalls.put)
    get, get_async = _both_peer_forms(PeerCalls.get)
    save, save_async = _both_peer_forms(PeerCalls.save)
    request, request_async = _both_peer_forms(PeerCalls.request)
    ping, ping_async = _both_peer_forms(PeerCalls.ping)
    send_control, send_control_async = _both_peer_forms(PeerCalls.send_control)

    @property
    def _communicator(self) -> Communicator:
        self._refuse_if_forked()
        if self._member is None:
            raise ValueError(
                f"This rank is not in the group of ranks {list(self.ranks)}, so it cannot make "
                "its calls. Put them under `if group:`."
            )
        return self._member

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return self._session.thread.run(coroutine)
        except KungFuError as error:
            self._note_raised(error)
            raise

    def _start(self, pending: Coroutine[Any, Any, T]) -> PeerHandle[T]:
        calls, unreported = self._communicator._peer_calls, self._engine.unreported
        try:
            started = self._session.thread.start(calls.with_handle(pending, unreported))
        except KungFuError:
            pending.close()
            raise
        return PeerHandle(started, self._refuse_if_forked, self._note_raised)

    def _note_raised(self, error: KungFuError) -> None:
        self._engine.unreported.note_raised()
        if isinstance(error, PeerLostError):
            self._report_lost(error.ranks)

    def _refuse_if_forked(self) -> None:
        if self._session.is_forked:
            raise KungFuError(FORKED)

    def _report_lost(self, ranks: Iterable[int]) -> None:
        self._session.report_lost([self.ranks[rank] for rank in ranks])


class _Outsider(Group):
    """Its own class, so that members reach their engine without a property's cost."""

    @property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._communicator._engine
