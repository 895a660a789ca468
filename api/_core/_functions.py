"""The public names of `kungfu`: the functions defined here, and our classes imported here.

Most of the functions are methods of the world, which they join on first use.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from kungfu._core import _current
from kungfu._core._group import Group as Group
from kungfu._core._group import Method, core_of
from kungfu._core._group import Queue as Queue
from kungfu._core._world import join_world, last_world
from kungfu.collective import CollectiveTimeoutError as CollectiveTimeoutError
from kungfu.collective import MismatchError as MismatchError
from kungfu.collective import NotSavedError as NotSavedError
from kungfu.collective import PeerLostError as PeerLostError
from kungfu.collective.engine import SHORTCUT_OPERATIONS
from kungfu.collective.handle import Handle as Handle
from kungfu.collective.handle import wait_all as wait_all
from kungfu.collective.handle import wait_any as wait_any
from kungfu.native import KungFuError as KungFuError
from kungfu.native import call_directly
from kungfu.transport.arrays import shared_array

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _on_world(method: Method[_P, _T]) -> Callable[_P, _T]:
    """Makes a function that calls `method` on the world."""

    @wraps(method)
    def function(*args: _P.args, **options: _P.kwargs) -> _T:
        world = _current.world
        return method(join_world() if world is None else world, *args, **options)

    _, *parameters = inspect.signature(method).parameters.values()
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__module__ = __name__
    return function


def _in_c(function: Callable[_P, _T], method: Any) -> Callable[_P, _T]:
    """The same function in C, if a known call of it can be repeated there."""
    name, operation = method.__name__, getattr(method, "__wrapped__", None)
    table = 2 if operation in SHORTCUT_OPERATIONS else {"send": 0, "recv": 1}.get(name)
    if table is None:
        return function
    # A C function has its signature at the top of its docstring, with no types.
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    doc = f"{name}{signature}\n--\n\n{method.__doc__}"
    made = call_directly(function, __name__, name, doc, _current.tables, table, operation)
    return cast(Callable[_P, _T], made)


def _both_forms(method: Method[_P, _T]) -> tuple[Callable[_P, _T], Callable[_P, Handle[_T]]]:
    """Makes the functions for a blocking method, and for its twin that returns a handle."""
    return _in_c(_on_world(method), method), _on_world(getattr(Group, f"{method.__name__}_async"))


def init() -> None:
    """Joins the job now, rather than on first use. Alone, a process is rank 0 of 1."""
    if world := join_world():
        core_of(world)  # It raises in a forked child.


def shutdown() -> None:
    """Leaves the job, as happens anyway at exit. If all ranks leave, they can join again."""
    _current.leave(abort=False)


def launch(fn: Callable[..., _T], n: int, args: Sequence[Any] = ()) -> list[_T]:
    """Runs `fn(*args)` on `n` new processes, which form a job. Returns their results by rank.

    If one fails, the others are stopped, and its error is raised here.
    """
    from kungfu._core import _launching

    return _launching.launch(fn, n, args)


def empty(shape: int | Sequence[int], dtype: Any = "float32") -> Any:
    """An uninitialised array in shared memory, which one host's ranks reduce with no staging."""
    return shared_array(_current.own_arena(), shape, dtype)


def rank() -> int:
    """This process's number, from 0. It is -1 once an elastic job has removed the process."""
    return last_world().rank()


def size() -> int:
    """The number of ranks."""
    return last_world().size()


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return last_world().local_rank()


def local_size() -> int:
    """The number of ranks on this host."""
    return last_world().local_size()


def barrier(*, name: str | None = None, timeout: float | None = None) -> None:
    """Returns once every rank has called it."""
    world = _current.world
    (join_world() if world is None else world).barrier(name=name, timeout=timeout)


new_group = _on_world(Group.new_group)
split = _on_world(Group.split)
new_queue = _on_world(Group.new_queue)
set_strategy = _on_world(Group.set_strategy)
on_control = _on_world(Group.on_control)
barrier_async = _on_world(Group.barrier_async)
nccl_use = _on_world(Group.nccl_use)
all_reduce, all_reduce_async = _both_forms(Group.all_reduce)
grouped_all_reduce, grouped_all_reduce_async = _both_forms(Group.grouped_all_reduce)
reduce, reduce_async = _both_forms(Group.reduce)
reduce_scatter, reduce_scatter_async = _both_forms(Group.reduce_scatter)
scan, scan_async = _both_forms(Group.scan)
broadcast, broadcast_async = _both_forms(Group.broadcast)
all_gather, all_gather_async = _both_forms(Group.all_gather)
gather, gather_async = _both_forms(Group.gather)
scatter, scatter_async = _both_forms(Group.scatter)
all_to_all, all_to_all_async = _both_forms(Group.all_to_all)
consensus, consensus_async = _both_forms(Group.consensus)
broadcast_object, broadcast_object_async = _both_forms(Group.broadcast_object)
all_gather_object, all_gather_object_async = _both_forms(Group.all_gather_object)
gather_object, gather_object_async = _both_forms(Group.gather_object)
scatter_object, scatter_object_async = _both_forms(Group.scatter_object)
send, send_async = _both_forms(Group.send)
recv, recv_async = _both_forms(Group.recv)
recv_any, recv_any_async = _both_forms(Group.recv_any)
probe, probe_async = _both_forms(Group.probe)
send_object, send_object_async = _both_forms(Group.send_object)
recv_object, recv_object_async = _both_forms(Group.recv_object)
sendrecv, sendrecv_async = _both_forms(Group.sendrecv)
put, put_async = _both_forms(Group.put)
get, get_async = _both_forms(Group.get)
save, save_async = _both_forms(Group.save)
request, request_async = _both_forms(Group.request)
ping, ping_async = _both_forms(Group.ping)
send_control, send_control_async = _both_forms(Group.send_control)
