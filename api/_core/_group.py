"""`kf.Group`: each call of a group, in a blocking form and in one that returns a handle."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from types import NoneType
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from numpy import empty, ndarray

from kungfu._core._exit import closing_timeout
from kungfu._core._session import Session
from kungfu.collective import Tuning, operations
from kungfu.collective.arguments import check_rank
from kungfu.collective.engine import (
    SHORTCUT_OPERATIONS,
    NcclUse,
    Task,
    finish_gpu_calls,
    gpu_engines,
    run_and_cache,
)
from kungfu.collective.group import GroupCore, Subgroup
from kungfu.collective.handle import Handle
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Operation
from kungfu.collective.p2p import PeerCall, PeerCalls
from kungfu.collective.strategies import StrategyChoice
from kungfu.native import repeat_call, repeat_message

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate["Group", P], T]

_NO_DATA = empty(0)


def _barrier_on_array(layout: RankLayout, x: Any) -> Operation[None]:
    """A barrier in the form that a shortcut needs."""
    return operations.barrier(layout)


def _collective_forms(
    operation: Callable[Concatenate[RankLayout, P], Operation[T]],
) -> tuple[Method[P, T], Method[P, Handle[T]]]:
    """Makes the two methods for a collective: the blocking one, and the one with a handle."""
    has_shortcut = operation in SHORTCUT_OPERATIONS

    @wraps(operation)
    def blocking(self: "Group", /, *args: P.args, **options: P.kwargs) -> Any:
        engine = self._engine
        if not has_shortcut:
            return Task(engine, operation(engine.layout, *args, **options)).run()
        result = repeat_call(engine.shortcuts, operation, *args, **options)
        if result is NotImplemented:
            return run_and_cache(engine, operation, *args, **options)
        return result

    @wraps(operation)
    def in_background(self: "Group", /, *args: P.args, **options: P.kwargs) -> Handle[T]:
        engine = self._engine
        return Task(engine, operation(engine.layout, *args, **options)).run_in_background()

    return blocking, in_background


def _peer_call_forms(
    call: Callable[Concatenate[PeerCalls, P], PeerCall[T]],
) -> tuple[Method[P, T], Method[P, Handle[T]]]:
    """Makes the same two methods for a peer-to-peer call."""

    @wraps(call)
    def blocking(self: "Group", /, *args: P.args, **options: P.kwargs) -> T:
        return call(core_of(self).peer_calls, *args, **options).run()

    @wraps(call)
    def in_background(self: "Group", /, *args: P.args, **options: P.kwargs) -> Handle[T]:
        return call(core_of(self).peer_calls, *args, **options).run_in_background()

    return blocking, in_background


class Group:
    """Some of the job's ranks. Ranks and roots in its calls count from 0 within it.

    On a rank that is not a member it is false, `rank()` is -1, and its calls raise.
    """

    def __init__(self, session: Session, core: GroupCore) -> None:
        self.ranks, self._rank = core.world_ranks, core.layout.rank
        self._hosts: Sequence[Hashable] = core.layout.hosts
        self._session, self._core, self._engine = session, core, core.engine
        self._queue_counts: Counter[tuple[int, int]] = Counter()

    def __repr__(self) -> str:
        return f"<Group of ranks {list(self.ranks)}>"

    def rank(self) -> int:
        """This process's number, from 0."""
        return self._rank

    def size(self) -> int:
        """The number of ranks."""
        return len(self.ranks)

    def local_rank(self) -> int:
        """This process's number among the ranks on its host."""
        return self._hosts[: self._rank].count(self._hosts[self._rank])

    def local_size(self) -> int:
        """The number of ranks on this host."""
        return self._hosts.count(self._hosts[self._rank])

    def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """Returns once every rank has called it, and its GPU has finished its earlier calls."""
        engine = self._engine
        if gpu_engines:
            finish_gpu_calls(timeout, repeats_errors=False)
        if name is not None or timeout is not None:
            self._barrier(name=name, timeout=timeout)
        elif repeat_call(engine.shortcuts, _barrier_on_array, _NO_DATA) is NotImplemented:
            run_and_cache(engine, _barrier_on_array, _NO_DATA)

    def send(self, x: Any, dst: int, *, name: str = "", timeout: float | None = None) -> None:
        """Passes an array to `dst`. A large one waits for its receiver."""
        sends = self._core.peer_calls.sends
        if type(x) is not ndarray or not repeat_message(sends, x, dst, name, timeout):
            self._send(x, dst, name=name, timeout=timeout)

    def recv(
        self, src: int, *, name: str = "", out: Any = None, timeout: float | None = None
    ) -> Any:
        """The next array of this name from `src`."""
        receives = self._core.peer_calls.receives
        if type(out) is ndarray and repeat_message(receives, out, src, name, timeout):
            return out
        return self._recv(src, name=name, out=out, timeout=timeout)

    def send_async(
        self, x: Any, dst: int, *, name: str = "", timeout: float | None = None
    ) -> Handle[None]:
        """As `send`, but returns a handle."""
        calls = self._core.peer_calls
        if type(x) is ndarray:
            if handle := calls.repeat_in_background(calls.sends, x, dst, name, timeout, NoneType):
                return handle
        return self._send_async(x, dst, name=name, timeout=timeout)

    def recv_async(
        self, src: int, *, name: str = "", out: Any = None, timeout: float | None = None
    ) -> Handle[Any]:
        """As `recv`, but returns a handle."""
        calls = self._core.peer_calls
        if type(out) is ndarray:
            repeat = calls.repeat_in_background
            if handle := repeat(calls.receives, out, src, name, timeout, lambda: out):
                return handle
        return self._recv_async(src, name=name, out=out, timeout=timeout)

    def new_group(self, ranks: Iterable[int], *, timeout: float | None = None) -> "Group":
        """Every rank calls this with the same list, whose order gives the new group's ranks."""
        return self._subgroup(core_of(self).agree_on_subgroup(ranks, timeout), timeout)

    def split(self, color: int | None, key: int = 0, *, timeout: float | None = None) -> "Group":
        """Groups the ranks of each `color`, ordered by `key` and then by rank.

        Every rank calls this. One that passes None gets a group that is false.
        """
        return self._subgroup(core_of(self).agree_on_split(color, key, timeout), timeout)

    def _subgroup(self, agreement: Operation[Subgroup], timeout: float | None) -> "Group":
        parent, session = self._core, self._session
        members, name = Task(parent.engine, agreement).run()
        if self.rank() not in members:
            return NonMemberGroup([self.ranks[rank] for rank in members], session)
        return Group(session, session.run(parent, parent.connect_subgroup(members, name, timeout)))

    def set_strategy(
        self,
        strategy: StrategyChoice,
        *,
        tuning: Tuning | None = None,
        timeout: float | None = None,
    ) -> None:
        """Every rank calls this with the same name, list of parents or plan function."""
        Task(self._engine, self._core.set_strategy(strategy, tuning, timeout)).run()

    def nccl_use(self) -> NcclUse:
        """How many of its calls have run on NCCL, and why none can, if that is known."""
        return self._engine.nccl.use()

    def new_queue(self, src: int, dst: int) -> "Queue | None":
        """A FIFO from `src` to `dst`, or None on other ranks. The two pair theirs up in order."""
        pair = check_rank(src, self.size(), "src"), check_rank(dst, self.size(), "dst")
        if self.rank() not in pair:
            return None
        self._queue_counts[pair] += 1
        return Queue(self, *pair, self._queue_counts[pair])

    def on_control(self, name: str, handler: Callable[[int, bytes], Any] | None) -> None:
        """Calls `handler(rank, data)` on the router's thread for each `send_control` of `name`."""
        core_of(self).peer_calls.on_control(name, handler)

    def close(self) -> None:
        """Frees a subgroup's connections and memory. `kf.shutdown()` closes all that are left."""
        if not self._core.is_closing:
            core = core_of(self)
            self._session.run(core, core.close(closing_timeout()))

    all_reduce, all_reduce_async = _collective_forms(operations.all_reduce)
    grouped_all_reduce, grouped_all_reduce_async = _collective_forms(operations.grouped_all_reduce)
    reduce, reduce_async = _collective_forms(operations.reduce)
    reduce_scatter, reduce_scatter_async = _collective_forms(operations.reduce_scatter)
    scan, scan_async = _collective_forms(operations.scan)
    broadcast, broadcast_async = _collective_forms(operations.broadcast)
    all_gather, all_gather_async = _collective_forms(operations.all_gather)
    gather, gather_async = _collective_forms(operations.gather)
    scatter, scatter_async = _collective_forms(operations.scatter)
    all_to_all, all_to_all_async = _collective_forms(operations.all_to_all)
    _barrier, barrier_async = _collective_forms(operations.barrier)
    consensus, consensus_async = _collective_forms(operations.consensus)
    broadcast_object, broadcast_object_async = _collective_forms(operations.broadcast_object)
    all_gather_object, all_gather_object_async = _collective_forms(operations.all_gather_object)
    gather_object, gather_object_async = _collective_forms(operations.gather_object)
    scatter_object, scatter_object_async = _collective_forms(operations.scatter_object)

    _send, _send_async = _peer_call_forms(PeerCalls.send)
    _recv, _recv_async = _peer_call_forms(PeerCalls.recv)
    recv_any, recv_any_async = _peer_call_forms(PeerCalls.recv_any)
    probe, probe_async = _peer_call_forms(PeerCalls.probe)
    send_object, send_object_async = _peer_call_forms(PeerCalls.send_object)
    recv_object, recv_object_async = _peer_call_forms(PeerCalls.recv_object)
    sendrecv, sendrecv_async = _peer_call_forms(PeerCalls.sendrecv)
    put, put_async = _peer_call_forms(PeerCalls.put)
    get, get_async = _peer_call_forms(PeerCalls.get)
    save, save_async = _peer_call_forms(PeerCalls.save)
    request, request_async = _peer_call_forms(PeerCalls.request)
    ping, ping_async = _peer_call_forms(PeerCalls.ping)
    send_control, send_control_async = _peer_call_forms(PeerCalls.send_control)


class Queue:
    """A FIFO of arrays, made by `new_queue`. Only `src` puts, and only `dst` gets."""

    def __init__(self, group: Group, src: int, dst: int, number: int) -> None:
        self._group, self.src, self.dst, self._number = group, src, dst, number

    def put(self, x: Any, *, timeout: float | None = None) -> None:
        """Copies `x`, and waits only while the queue is full."""
        self._require(self.src, "put")
        self._group.put(x, self.dst, queue=self._number, timeout=timeout)

    def get(self, *, out: Any = None, timeout: float | None = None) -> Any:
        """Waits for the oldest array."""
        self._require(self.dst, "get")
        return self._group.get(self.src, queue=self._number, out=out, timeout=timeout)

    def _require(self, rank: int, verb: str) -> None:
        if self._group.rank() != rank:
            raise ValueError(
                f"this queue runs from rank {self.src} to rank {self.dst}, "
                f"so only rank {rank} can {verb}"
            )


class NonMemberGroup(Group):
    """A group that this process is not in. It is false, and its calls raise.

    A class of its own, so that members reach their engine without a property's cost.
    """

    def __init__(self, ranks: Iterable[int], session: Session | None = None) -> None:
        self.ranks, self._rank, self._queue_counts = tuple(ranks), -1, Counter()
        if session is not None:  # An elastic worker's placeholder has none.
            self._session = session

    def __bool__(self) -> bool:
        return False

    def close(self) -> None:
        """Does nothing, since it holds nothing."""

    def refuse_call(self) -> NoReturn:
        """Raises the error of every call."""
        self._session.refuse_if_forked()
        which = f"of ranks {list(self.ranks)}" if self.ranks else "that split(None) gave it"
        raise ValueError(
            f"This rank is not in the group {which}, so it cannot make its calls. "
            "Put them under `if group:`."
        )

    _core = _engine = _hosts = property(lambda self: self.refuse_call())


def core_of(group: Group) -> GroupCore:
    """The `GroupCore` behind a group. Raises in a non-member or a forked child."""
    core = group._core
    group._session.refuse_if_forked()
    return core


def session_of(group: Group) -> Session:
    return group._session
