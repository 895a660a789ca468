"""`Communicator`: each call of a group, in a form that is awaited on the router's own loop."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from kungfu.collective import operations
from kungfu.collective.engine import Task, await_gpu_calls
from kungfu.collective.group import CLOSE_SECONDS, GroupCore, GroupOptions, Subgroup
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Operation
from kungfu.collective.p2p import PeerCall, PeerCalls
from kungfu.collective.strategies import StrategyChoice, Tuning
from kungfu.transport import Router
from kungfu.transport.arguments import check_timeout
from kungfu.transport.arrays import new_arena, shared_array

P = ParamSpec("P")
T = TypeVar("T")
Awaited = Callable[Concatenate["Communicator", P], Coroutine[Any, Any, T]]


def _awaited(operation: Callable[Concatenate[RankLayout, P], Operation[T]]) -> Awaited[P, T]:
    @wraps(operation)
    async def method(self: "Communicator", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._run(operation(self._core.layout, *args, **options))

    return method


def _awaited_peer_call(call: Callable[Concatenate[PeerCalls, P], PeerCall[T]]) -> Awaited[P, T]:
    @wraps(call)
    async def method(self: "Communicator", /, *args: P.args, **options: P.kwargs) -> T:
        return await call(self._core.peer_calls, *args, **options).run_on_loop()

    return method


class Communicator:
    """A group whose calls are awaited, made by `connect`. `rank` indexes its `size` addresses."""

    def __init__(self, core: GroupCore) -> None:
        self._core = core
        self.rank, self.size = core.layout.rank, core.layout.size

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
        timeout = check_timeout(timeout, router.timeout)
        options = GroupOptions(
            strategy=strategy,
            tuning=tuning,
            arena=new_arena(),
            timeout=timeout,
            join_timeout=check_timeout(join_timeout, timeout),
            stall_warning=check_timeout(stall_warning, 0),
        )
        return cls(await GroupCore.connect(router, addresses, name, options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: object, *rest: object) -> None:
        await self.close(timeout=None if error is None else CLOSE_SECONDS)

    async def close(self, *, timeout: float | None = None) -> None:
        """Leaves the group and its subgroups. Other ranks can finish the calls that we finished.

        What was put must be taken within the group's timeout, or this raises. With a `timeout`,
        what is left after that long is dropped.
        """
        await self._core.close(None if timeout is None else check_timeout(timeout, 0))
        if timeout is None:
            self._core.engine.unreported.check()

    async def new_group(self, ranks: Iterable[int], *, timeout: float | None = None) -> Self | None:
        """Every rank calls this with the same list. Those that are not in it get None."""
        return await self._subgroup(self._core.agree_on_subgroup(ranks, timeout), timeout)

    async def split(
        self, color: int | None, key: int = 0, *, timeout: float | None = None
    ) -> Self | None:
        """Groups the ranks of each `color`, ordered by `key` and then by rank. None gets None."""
        return await self._subgroup(self._core.agree_on_split(color, key, timeout), timeout)

    async def set_strategy(
        self,
        strategy: StrategyChoice,
        *,
        tuning: Tuning | None = None,
        timeout: float | None = None,
    ) -> None:
        """Every rank calls this. It applies to the calls made after it returns."""
        await self._run(self._core.set_strategy(strategy, tuning, timeout))

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """An uninitialised array that this group's ranks on one host reduce with no staging."""
        return shared_array(self._core.engine.arena, shape, dtype)

    async def barrier(self, *, name: str | None = None, timeout: float | None = None) -> None:
        """Returns once every rank has called it, and its GPU has finished its earlier calls."""
        await await_gpu_calls(timeout)
        await self._run(operations.barrier(self._core.layout, name=name, timeout=timeout))

    def on_control(self, name: str, handler: Callable[[int, bytes], Any] | None) -> None:
        """Calls `handler(rank, data)` for each `send_control` of this name."""
        self._core.peer_calls.on_control(name, handler)

    all_reduce = _awaited(operations.all_reduce)
    grouped_all_reduce = _awaited(operations.grouped_all_reduce)
    reduce = _awaited(operations.reduce)
    reduce_scatter = _awaited(operations.reduce_scatter)
    scan = _awaited(operations.scan)
    broadcast = _awaited(operations.broadcast)
    all_gather = _awaited(operations.all_gather)
    gather = _awaited(operations.gather)
    scatter = _awaited(operations.scatter)
    all_to_all = _awaited(operations.all_to_all)
    consensus = _awaited(operations.consensus)
    broadcast_object = _awaited(operations.broadcast_object)
    all_gather_object = _awaited(operations.all_gather_object)
    gather_object = _awaited(operations.gather_object)
    scatter_object = _awaited(operations.scatter_object)

    send = _awaited_peer_call(PeerCalls.send)
    recv = _awaited_peer_call(PeerCalls.recv)
    recv_any = _awaited_peer_call(PeerCalls.recv_any)
    probe = _awaited_peer_call(PeerCalls.probe)
    send_object = _awaited_peer_call(PeerCalls.send_object)
    recv_object = _awaited_peer_call(PeerCalls.recv_object)
    sendrecv = _awaited_peer_call(PeerCalls.sendrecv)
    put = _awaited_peer_call(PeerCalls.put)
    get = _awaited_peer_call(PeerCalls.get)
    save = _awaited_peer_call(PeerCalls.save)
    request = _awaited_peer_call(PeerCalls.request)
    ping = _awaited_peer_call(PeerCalls.ping)
    send_control = _awaited_peer_call(PeerCalls.send_control)

    async def _subgroup(self, agreement: Operation[Subgroup], timeout: float | None) -> Self | None:
        members, name = await self._run(agreement)
        if self.rank not in members:
            return None
        return type(self)(await self._core.connect_subgroup(members, name, timeout))

    async def _run(self, operation: Operation[T]) -> T:
        result: T = await Task(self._core.engine, operation).run_on_loop()
        return result
