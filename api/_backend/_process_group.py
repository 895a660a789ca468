"""The methods that `torch.distributed` calls, under the names that it gives them."""

import sys
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from kungfu._backend._arguments import read_options, sole_entry, sole_list
from kungfu._backend._joining import store_under
from kungfu._backend._operations import _data_movement as movement
from kungfu._backend._operations import _reductions as reductions
from kungfu._backend._operations._buckets import share_if_bucket
from kungfu._backend._operations._composition import for_each_pair
from kungfu._backend._operations._tensors import Tensor, Tensors
from kungfu._backend._running._runner import GroupRunner, RefusingRunner
from kungfu._backend._running._work import DoneWork
from kungfu._frameworks._torch_distributed import (
    BackendStandIn,
    adapt_ddp,
    is_profiling,
    is_registered,
    made_default_store,
    never_compiled,
    profiled,
)
from kungfu.collective.engine import NcclUse
from kungfu.collective.operations import Operation

Lists = list[Tensors]

# A second init_process_group may reach rank 0's server before rank 0 has destroyed the first
# group. If the server then closed, that rank would fail, so it stays for the next group to share.
_kept_stores: list[Any] = []


@never_compiled
class ProcessGroupKungFu(dist.ProcessGroup):  # type: ignore[misc]
    """One process group. It defines no `new_group`: PyTorch would call that for Gloo groups too."""

    def __init__(self, options: Any, runner: GroupRunner | RefusingRunner) -> None:
        super().__init__(options.group_rank, options.group_size)
        adapt_ddp(ProcessGroupKungFu)
        self.use_runner(runner)
        self._store, self._name, self._description = options.store, options.group_id, "undefined"

    def use_runner(self, runner: GroupRunner | RefusingRunner) -> None:
        self._runner, self.layout = runner, runner.layout
        self._backend = BackendStandIn(runner.set_timeout)

    def allreduce(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts, tensor = read_options(rest, named), sole_entry(tensors, "all_reduce")
        share_if_bucket(tensor, sys._getframe().f_back, self._runner.arena)
        operation = reductions.all_reduce(self.layout, tensor, opts.reduceOp)
        return self._run("all_reduce", operation, opts, [tensor])

    def allreduce_coalesced(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        operation = reductions.all_reduce_coalesced(self.layout, tensors, opts.reduceOp)
        return self._run("all_reduce", operation, opts, tensors)

    def reduce(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts, tensor = read_options(rest, named), sole_entry(tensors, "reduce")
        operation = reductions.reduce(self.layout, tensor, opts.reduceOp, opts.rootRank)
        return self._run("reduce", operation, opts, [tensor])

    def reduce_scatter(self, outputs: Tensors, inputs: Lists, *rest: Any, **named: Any) -> DoneWork:
        opts, call = read_options(rest, named), "reduce_scatter"
        output, tensors = sole_entry(outputs, call), sole_list(inputs, call)
        operation = reductions.reduce_scatter(self.layout, output, tensors, opts.reduceOp)
        return self._run("reduce_scatter", operation, opts, [output], *tensors)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *rest: Any, **named: Any
    ) -> DoneWork:
        return self.reduce_scatter_single_coalesced([output], [input], *rest, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> DoneWork:
        opts = read_options(rest, named)
        single = partial(reductions.reduce_scatter_single, self.layout, op=opts.reduceOp)
        operation = for_each_pair("reduce_scatter", single, outputs, inputs)
        return self._run("reduce_scatter", operation, opts, outputs, *inputs)

    def broadcast(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts, tensor = read_options(rest, named), sole_entry(tensors, "broadcast")
        operation = movement.broadcast(self.layout, tensor, opts.rootRank)
        return self._run("broadcast", operation, opts, [tensor])

    def allgather(self, outputs: Lists, inputs: Tensors, *rest: Any, **named: Any) -> DoneWork:
        tensors, tensor = sole_list(outputs, "all_gather"), sole_entry(inputs, "all_gather")
        operation = movement.all_gather(self.layout, tensors, tensor)
        return self._run("all_gather", operation, read_options(rest, named), tensors, tensor)

    def allgather_coalesced(
        self, outputs: Lists, inputs: Tensors, *rest: Any, **named: Any
    ) -> DoneWork:
        operation = movement.all_gather_coalesced(self.layout, outputs, inputs)
        tensors = [tensor for each in outputs for tensor in each]
        return self._run("all_gather", operation, read_options(rest, named), tensors, *inputs)

    def all_gather_single(
        self, output: Tensor, input: Tensor, *rest: Any, **named: Any
    ) -> DoneWork:
        return self.all_gather_single_coalesced([output], [input], *rest, **named)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> DoneWork:
        opts, single = read_options(rest, named), partial(movement.all_gather_single, self.layout)
        operation = for_each_pair("all_gather", single, outputs, inputs)
        return self._run("all_gather", operation, opts, outputs, *inputs)

    def gather(self, outputs: Lists, inputs: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        tensors, tensor = sole_list(outputs, "gather"), sole_entry(inputs, "gather")
        operation = movement.gather(self.layout, tensors, tensor, opts.rootRank)
        return self._run("gather", operation, opts, tensors or [tensor], tensor)

    def gather_single(self, output: Tensor, input: Tensor, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        operation = movement.gather_single(self.layout, output, input, opts.rootRank)
        return self._run("gather", operation, opts, [output], input)

    def scatter(self, outputs: Tensors, inputs: Lists, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        output, tensors = sole_entry(outputs, "scatter"), sole_list(inputs, "scatter")
        operation = movement.scatter(self.layout, output, tensors, opts.rootRank)
        return self._run("scatter", operation, opts, [output], *tensors)

    def alltoall(self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any) -> DoneWork:
        operation = movement.all_to_all(self.layout, outputs, inputs)
        return self._run("all_to_all", operation, read_options(rest, named), outputs, *inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        *rest: Any,
        **named: Any,
    ) -> DoneWork:
        splits = output_split_sizes, input_split_sizes
        operation = movement.all_to_all_single(self.layout, output, input, *splits)
        return self._run("all_to_all", operation, read_options(rest, named), [output], input)

    def barrier(self, *rest: Any, **named: Any) -> DoneWork:
        opts, barrier = read_options(rest, named), self._runner.barrier
        return profiled("barrier", barrier, opts) if is_profiling() else barrier(opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier that times out names all the missing ranks."""
        self.barrier(timeout=timeout).wait()

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> DoneWork:
        tensor = sole_entry(tensors, "send")
        if is_profiling():
            return profiled("send", self._runner.send, tensor, dstRank, tag)
        return self._runner.send(tensor, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> DoneWork:
        tensor = sole_entry(tensors, "recv")
        if is_profiling():
            return profiled("recv", self._runner.receive, tensor, srcRank, tag)
        return self._runner.receive(tensor, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> DoneWork:
        return self.recv(tensors, None, tag)

    # Their names in other versions of PyTorch.
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def rank(self) -> int:
        # Every send asks, and the inherited method takes a fifth of its time.
        return self._runner.rank

    def nccl_use(self) -> NcclUse:
        return self._runner.nccl_use()

    def set_timeout(self, timeout: timedelta) -> None:
        self._runner.set_timeout(timeout)

    def shutdown(self) -> None:
        self._close(abort=False)

    def abort(self) -> None:
        self._close(abort=True)

    def getBackendName(self) -> str:
        return "kungfu"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    name = _get_backend_name = getBackendName
    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)

    def get_group_store(self) -> Any:
        return self._store

    # PyTorch has no public way to say what a group that is written in Python can do.

    supports_abort_hooks = supports_reconfigure = supports_window = False

    @property
    def _device_types(self) -> list[Any]:
        # While it makes a group, PyTorch takes any device as the sign of a C++ backend.
        return [torch.device("cpu"), torch.device("cuda")] if is_registered(self) else []

    def _get_backend(self, device: Any) -> Any:
        return self._backend

    get_backend = _get_backend

    def _start_coalescing(self, device: Any) -> None:
        raise ValueError("The kungfu backend coalesces only without device=. Leave it out.")

    def _run(
        self, name: str, operation: Operation[None], opts: Any, tensors: Tensors, *inputs: Tensor
    ) -> DoneWork:
        if is_profiling():
            return profiled(name, self._runner.run, operation, opts, tensors, *inputs)
        return self._runner.run(operation, opts, tensors, *inputs)

    def _close(self, *, abort: bool) -> None:
        store, self._store = store_under(self._store, dist.TCPStore), None
        serves_store = self is dist.group.WORLD and self.rank() == 0 and made_default_store()
        if serves_store and self.size() > 1 and store is not None:
            _kept_stores[:] = [store]
        self._runner.close(abort=abort)
