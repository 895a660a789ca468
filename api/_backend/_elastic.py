"""The process groups of an elastic worker, which follow the job's membership.

Each is a subgroup on the membership's own session, so it needs no store, its calls end with the
version, and its losses are blamed as those of `kf.*` calls are. Before each call of the training
function every group ends, and a default group that was made outside the function is made again.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NoReturn
from weakref import WeakSet

import numpy as np
import torch
import torch.distributed as dist

from kungfu._backend._process_group import ProcessGroupKungFu
from kungfu._backend._running._runner import GroupRunner, RefusingRunner
from kungfu._core import (
    Group,
    NonMemberGroup,
    closing_timeout,
    core_of,
    is_raising,
    join_world,
    session_of,
)
from kungfu._core.membership import ElasticWorker, current_worker
from kungfu._frameworks import _torch_distributed as private
from kungfu.collective import MismatchError
from kungfu.collective.group import GroupCore
from kungfu.native import KungFuError

# Each default group starts a range of names this long. A mesh finds its groups by name, so an old
# mesh must not find new ones.
_NAMES = 1_000_000
_ENDED_KEPT = 64  # groups whose use gives our error, and not one of PyTorch's
_ABORT_SECONDS = 0.5
_PING_SECONDS = 2.0


def init_in_worker(init: Callable[..., None], /, *given: Any, **named: Any) -> None:
    """Calls PyTorch's `init_process_group`, for an elastic group unless it is told otherwise."""
    arguments = inspect.signature(init).bind(*given, **named).arguments
    backends = {each.rpartition(":")[2] for each in str(arguments.get("backend")).split(",")}
    has_store = arguments.get("store") is not None
    has_url = arguments.get("init_method") not in (None, "env://")
    is_ours = {each.lower() for each in backends} == {"kungfu"} and not (has_store or has_url)
    if is_ours and not dist.is_initialized() and (worker := current_worker()) is not None:
        _groups_of(worker).start(partial(init, **arguments))
    else:
        init(*given, **named)


class NoStore(dist.Store):  # type: ignore[misc]
    """What PyTorch passes to each new group in place of a store."""

    def __init__(self, groups: "ElasticGroups") -> None:
        super().__init__()
        self.groups = groups

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise KungFuError(
            "In an elastic job the default group has no store, which groups of other backends "
            'need. Leave out new_group\'s backend=, or pass "kungfu", which takes CPU tensors too.'
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = clone = _refuse


class _EndedWorld(NonMemberGroup):
    def refuse_call(self, *hook_arguments: Any) -> NoReturn:
        raise KungFuError(
            "This process group, or the DeviceMesh or DistributedDataParallel that uses it, is of "
            "an earlier membership. Make it inside the function that has @kf.elastic.run."
        )


class ElasticGroups:
    """Makes and ends a worker's process groups."""

    def __init__(self, worker: ElasticWorker) -> None:
        self._worker, self._store = worker, NoStore(self)
        # The script's last call of `init_process_group`, and its last outside the function.
        self._init: Callable[..., None] | None = None
        self._outer_init: Callable[..., None] | None = None
        self._phase = worker.phase
        self._number = 0  # of the default group, on which all ranks agree
        # Groups with their ranks in the world. The first open one is the default group.
        self._open: list[tuple[ProcessGroupKungFu, list[int]]] = []
        self._ended: list[tuple[ProcessGroupKungFu, list[int]]] = []
        self._models: WeakSet[Any] = WeakSet()
        self._failure: Exception | None = None  # of the first call to fail in a backward pass
        private.watch_training(self._models.add, self._raising_own_errors)
        worker.on_new_world = self._follow

    def start(self, init: Callable[..., None]) -> None:
        """Makes the default group for the script."""
        self._end_groups()
        self._make_default(init, join_world())
        self._init = init
        if not self._worker.is_in_run:
            self._outer_init = init

    def create(self, options: Any) -> ProcessGroupKungFu:
        """Makes the group that PyTorch's `options` describe."""
        world, size = self._world, options.group_size
        ranks = list(options.global_ranks_in_group or range(size))
        if isinstance(world, NonMemberGroup):
            rank = min(options.group_rank, world.rank())  # A detached worker's is -1.
            group = ProcessGroupKungFu(options, RefusingRunner(world, rank, size))
        else:
            group = ProcessGroupKungFu(options, self._connect(world, ranks, options))
        self._open.append((group, ranks))
        return group

    def _follow(self, world: Group) -> None:
        is_ours = bool(self._open) and dist.group.WORLD is self._open[0][0]
        if self._phase != self._worker.phase and not is_ours:
            self._outer_init = None  # The script has destroyed it for good.
        self._phase = self._worker.phase
        # A worker that leaves does not come to the function's own call again.
        init = self._init if is_ours and not world else self._outer_init
        self._end_groups()
        if is_ours:
            dist.destroy_process_group()
        if init is not None and not dist.is_initialized():
            self._make_default(init, world)

    def _make_default(self, init: Callable[..., None], world: Group) -> None:
        self._world, self._number = world, self._number + 1
        if world:
            # Unlike connecting, this also names exactly the ranks that do not come.
            number = world.all_reduce(np.array(self._number), op="max", name="init_process_group")
            self._number = int(number)
        private.number_groups_from(self._number * _NAMES)
        # PyTorch would add a prefix with the rank to tracebacks, once more each time.
        excepthook = sys.excepthook
        try:
            rank, size = max(world.rank(), 0), max(world.size(), 1)
            init(init_method=None, store=self._store, rank=rank, world_size=size)
        finally:
            sys.excepthook = excepthook
        for group, ranks in self._ended:
            private.keep_resolving(group, ranks)

    def _end_groups(self) -> None:
        """Ends the open groups, and drops all that depends on them or on this worker's rank."""
        if not self._open:
            return
        ended, groups = _EndedWorld(()), {group for group, _ in self._open}
        for group in groups:
            group.abort()
            group.use_runner(RefusingRunner(ended, group.rank(), group.size()))
        self._ended = [*self._ended, *self._open][-_ENDED_KEPT:]
        self._open, self._failure = [], None
        for model in [each for each in self._models if each.process_group in groups]:
            private.remove_ddp_hooks(model)
            model.register_forward_pre_hook(ended.refuse_call)
        private.clear_mesh_caches()
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()  # Compiled code has ranks, sizes and names as constants.

    def _connect(self, world: Group, ranks: list[int], options: Any) -> GroupRunner:
        session, parent = session_of(world), core_of(world)
        is_default = options.timeout == dist.default_pg_timeout
        seconds = None if is_default else options.timeout.total_seconds()
        name = f"torch {self._number}-{options.group_id}"
        try:
            core = session.thread.run(parent.connect_subgroup(ranks, name, seconds))
        except KungFuError as error:
            if parent.engine.causes():
                raise parent.engine.error_for("Making a process group") from None
            if not isinstance(error, MismatchError):
                # It names only neighbours, or nobody, so ranks that do not answer are blamed first.
                if lost := _silent_among(world, ranks) or error.ranks:
                    session.report_lost(lost)
            raise
        if seconds is not None:
            core.set_timeout(seconds)
        runner = GroupRunner(core, partial(self._leave, world, core), self._note_failure)
        self._worker.report_first_at_exit()
        return runner

    def _leave(self, world: Group, core: GroupCore, *, abort: bool) -> None:
        # The others would drop a rank that leaves in a `finally` before it has reported its error.
        if core.is_closing or (self._worker.is_in_run and is_raising()):
            return
        session_of(world).run(core, core.close(_ABORT_SECONDS if abort else closing_timeout()))
        if not (abort or is_raising()):
            core.engine.unreported.check()

    def _note_failure(self, error: Exception) -> None:
        self._failure = self._failure or error

    @contextmanager
    def _raising_own_errors(self) -> Iterator[None]:
        """Has `backward` raise a failed call's error, which DDP turns into a plain RuntimeError.

        The job could not tell that from a bug of the script's.
        """
        self._failure = None
        try:
            yield
        except RuntimeError as error:
            if type(error) is RuntimeError and self._failure is not None:
                raise self._failure from None
            raise


def _silent_among(world: Group, ranks: list[int]) -> list[int]:
    others = [rank for rank in ranks if rank != world.rank()]
    pings = {rank: world.ping_async(rank, timeout=_PING_SECONDS) for rank in others}
    for rank in others:
        with suppress(KungFuError):
            pings[rank].wait()
            del pings[rank]
    return list(pings)


_groups_of = cache(ElasticGroups)
