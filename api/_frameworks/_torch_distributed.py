"""The private interfaces of PyTorch that the `torch.distributed` backend uses."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from inspect import isfunction
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch.distributed import distributed_c10d as c10d

from kungfu._frameworks._probe import require_names
from kungfu._frameworks._torch_private import TESTED

T = TypeVar("T")

# The function that runs autograd, and so calls DDP's C++ reducer.
BACKWARD_FUNCTION = "_engine_run_backward"


def move_storage(storage: Any, allocate: Callable[[int], Any]) -> None:
    """Moves a storage and all its views into a buffer from `allocate`, if this PyTorch can.

    If not, a bucket is staged like any tensor, with the same results.
    """
    if hasattr(storage, "_swap_data_ptr_"):
        with suppress(RuntimeError, TypeError):
            memory = torch.frombuffer(allocate(storage.nbytes()), dtype=torch.uint8)
            storage._swap_data_ptr_(memory.untyped_storage().copy_(storage))


class BackendStandIn:
    """Stands for the C++ object that PyTorch asks what a group can do."""

    supports_splitting = supports_coalescing = False

    def __init__(self, set_timeout: Callable[[Any], None]) -> None:
        self._set_default_timeout = self.set_timeout = set_timeout

    def name(self) -> str:
        return "kungfu"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # Up to 2.13, `_set_pg_timeout` passes over all but Gloo and NCCL.
        is_needed = not hasattr(torch.distributed, "set_timeout")
        return getattr(torch.distributed, "ProcessGroupGloo", object) if is_needed else type(self)


@cache
def adapt_ddp(group_type: type) -> None:
    """Wraps the two calls in which DDP's C++ code cannot use a group that is written in Python."""
    dist, ddp = torch.distributed, torch.nn.parallel.DistributedDataParallel
    works: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def keep_work(original: Any, reducer: Any, work: Any, *rest: Any) -> None:
        # The reducer holds only the C++ half of a `Work`, which never ends without the other.
        works[reducer] = work
        original(reducer, work, *rest)

    def use_python_hook(original: Any, model: Any, comm_hook_type: Any) -> None:
        # The C++ hook needs a future of C++ tensors, which Python cannot make.
        group = model.process_group
        if isinstance(group, group_type) and comm_hook_type.name == "FP16_COMPRESS":
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        else:
            original(model, comm_hook_type)

    for owner, name, wrapper in [
        (dist.Reducer, "_set_forward_pass_work_handle", keep_work),
        (ddp, "_register_builtin_comm_hook", use_python_hook),
    ]:
        if hasattr(owner, name):
            _wrap(owner, name, wrapper)


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    """Replaces a function or a method by `wrapper`, which gets the original first."""
    original = getattr(owner, name)
    wrapped = wraps(original)(lambda *given, **named: wrapper(original, *given, **named))
    setattr(owner, name, never_compiled(wrapped))


def never_compiled(code: T) -> T:
    """Keeps torch.compile out of a function, or a class's methods, and out of all that they call.

    `torch.compiler.disable` would import the compiler, which takes seconds, and slow each call.
    """
    for each in filter(isfunction, vars(code).values() if isinstance(code, type) else [code]):
        vars(each)["_torchdynamo_disable"] = True  # for a caller that is being compiled
        with suppress(AttributeError):  # Then a script that compiles gets the compiler's error.
            frames = torch._C._dynamo.eval_frame
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(each.__code__, frames._FrameExecStrategy(skip, skip))
    return code


is_profiling = getattr(torch.autograd, "_profiler_enabled", bool)


def profiled(name: str, call: Callable[..., T], *arguments: Any) -> T:
    """Makes a call, which torch.profiler shows until the `Work` that it returns has ended."""
    with torch.profiler.record_function(f"kungfu:{name}") as record:
        work: Any = call(*arguments)
        if not work.is_completed() and hasattr(record, "_call_end_callbacks_on_future"):
            record._call_end_callbacks_on_future(work.get_future())
    return cast(T, work)


def is_registered(group: Any) -> bool:
    """Whether PyTorch has finished making the group, and has yet to destroy it."""
    return group in c10d._world.pg_map


def made_default_store() -> bool:
    """Whether `init_process_group` made its own store from a URL, rather than being given one."""
    return bool(getattr(c10d, "_default_pg_init_method", True))


# Making the groups again in an elastic job

_ELASTIC_NAMES = {
    "torch.autograd": [BACKWARD_FUNCTION],
    "torch.distributed.distributed_c10d": ["_register_process_group"],
    "torch.distributed.distributed_c10d._world": ["group_count", "pg_group_ranks"],
    "torch.nn.parallel.DistributedDataParallel": ["_ddp_init_helper", "_remove_autograd_hooks"],
}
# What empties each cache that holds meshes, by module of `torch.distributed`. Versions differ.
_MESH_CACHES = {
    "device_mesh": ["_mesh_resources.root_to_flatten_mapping.clear"],
    "tensor._api": [
        "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear",
        "torch._C._clear_DTensor_sharding_propagator_cache",
    ],
    "tensor._redistribute": ["_gen_transform_infos.cache_clear", "_planner_cache.clear"],
}


def watch_training(on_ddp: Callable[[Any], None], around_backward: Callable[[], Any]) -> None:
    """Passes each new DDP to `on_ddp`, and runs each backward pass in a context manager.

    A DDP must be known, since its hooks stay on the parameters after its group has ended.
    """
    require_names(torch, TESTED, _ELASTIC_NAMES)

    def note_ddp(original: Any, model: Any, *rest: Any, **named: Any) -> None:
        original(model, *rest, **named)
        on_ddp(model)

    def run_backward(original: Any, *given: Any, **named: Any) -> Any:
        with around_backward():
            return original(*given, **named)

    _wrap(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", note_ddp)
    _wrap(torch.autograd, BACKWARD_FUNCTION, run_backward)


def remove_ddp_hooks(model: Any) -> None:
    """Keeps a DDP from reducing the gradients of its parameters."""
    model._remove_autograd_hooks()
    for handle in getattr(model, "_accum_grad_hooks", ()):
        handle.remove()


def number_groups_from(first: int) -> None:
    """Sets the counter from which PyTorch names its groups."""
    c10d._world.group_count = first


def keep_resolving(group: Any, ranks: list[int]) -> None:
    """Lets calls on a destroyed group, or on a mesh that has its name, get as far as the group."""
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    if group.group_name.isdigit():  # Any other name is a hash, which a new group may get again.
        c10d._register_process_group(group.group_name, group)


def clear_mesh_caches() -> None:
    """Meshes of one shape compare equal, so DTensor would find one with an old coordinate."""
    for name, paths in _MESH_CACHES.items():
        for path in paths:
            with suppress(KeyError, AttributeError):
                attrgetter(path)(sys.modules[f"torch.distributed.{name}"])()
