"""The methods that `torch.distributed` calls, under the names that it gives them."""

import sys
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from kungfu._backend import _moving as moving
from kungfu._backend import _reducing as reducing
from kungfu._backend._arguments import only, only_list, read_options
from kungfu._backend._buckets import share_if_bucket
from kungfu._backend._joining import join
from kungfu._backend._runner import Runner
from kungfu._backend._steps import in_turn
from kungfu._backend._tensors import Tensor
from kungfu._backend._work import DoneWork, Work

Tensors = list[Tensor]
Lists = list[Tensors]

# Stands for the C++ object that PyTorch asks what a group can do.
_ABILITIES = SimpleNamespace(
    name=lambda: "kungfu", supports_splitting=False, supports_coalescing=False
)
# A second init_process_group may reach rank 0's server before rank 0 has destroyed the first
# group. If the server then closed, that rank would fail, so it stays for the next group to share.
_kept_stores: list[Any] = []


class ProcessGroupKungFu(dist.ProcessGroup):  # type: ignore[misc]
    """It has no `new_group`, which PyTorch would call even for a Gloo subgroup."""

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._runner = Runner(join(options))
        self._run, self._place = self._runner.run, self._runner.place
        self._store, self._name, self._description = options.store, options.group_id, "undefined"

    def allreduce(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts, tensor = read_options(rest, named), only(tensors, "all_reduce")
        share_if_bucket(tensor, sys._getframe().f_back, self._runner.arena)
        return self._run(reducing.all_reduce(self._place, tensor, opts.reduceOp), opts, [tensor])

    def allreduce_coalesced(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        operation = reducing.all_reduce_coalesced(self._place, tensors, opts.reduceOp)
        return self._run(operation, opts, tensors)

    def reduce(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts, tensor = read_options(rest, named), only(tensors, "reduce")
        operation = reducing.reduce(self._place, tensor, opts.reduceOp, opts.rootRank)
        return self._run(operation, opts, [tensor])

    def reduce_scatter(self, outputs: Tensors, inputs: Lists, *rest: Any, **named: Any) -> DoneWork:
        opts, call = read_options(rest, named), "reduce_scatter"
        output, tensors = only(outputs, call), only_list(inputs, call)
        operation = reducing.reduce_scatter(self._place, output, tensors, opts.reduceOp)
        return self._run(operation, opts, [output])

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, *rest: Any, **named: Any
    ) -> DoneWork:
        return self.reduce_scatter_single_coalesced([output], [input], *rest, **named)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> DoneWork:
        opts = read_options(rest, named)
        each = [
            reducing.reduce_scatter_single(self._place, output, tensor, opts.reduceOp)
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._run(in_turn("reduce_scatter", each), opts, outputs)

    def broadcast(self, tensors: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts, tensor = read_options(rest, named), only(tensors, "broadcast")
        return self._run(moving.broadcast(self._place, tensor, opts.rootRank), opts, [tensor])

    def allgather(self, outputs: Lists, inputs: Tensors, *rest: Any, **named: Any) -> DoneWork:
        tensors, tensor = only_list(outputs, "all_gather"), only(inputs, "all_gather")
        operation = moving.all_gather(self._place, tensors, tensor)
        return self._run(operation, read_options(rest, named), tensors)

    def allgather_coalesced(
        self, outputs: Lists, inputs: Tensors, *rest: Any, **named: Any
    ) -> DoneWork:
        operation = moving.all_gather_coalesced(self._place, outputs, inputs)
        tensors = [tensor for each in outputs for tensor in each]
        return self._run(operation, read_options(rest, named), tensors)

    def all_gather_single(
        self, output: Tensor, input: Tensor, *rest: Any, **named: Any
    ) -> DoneWork:
        return self.all_gather_single_coalesced([output], [input], *rest, **named)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> DoneWork:
        each = [
            moving.all_gather_single(self._place, output, tensor)
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._run(in_turn("all_gather", each), read_options(rest, named), outputs)

    def gather(self, outputs: Lists, inputs: Tensors, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        tensors, tensor = only_list(outputs, "gather"), only(inputs, "gather")
        operation = moving.gather(self._place, tensors, tensor, opts.rootRank)
        return self._run(operation, opts, tensors or [tensor])

    def scatter(self, outputs: Tensors, inputs: Lists, *rest: Any, **named: Any) -> DoneWork:
        opts = read_options(rest, named)
        output, tensors = only(outputs, "scatter"), only_list(inputs, "scatter")
        operation = moving.scatter(self._place, output, tensors, opts.rootRank)
        return self._run(operation, opts, [output])

    def alltoall(self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any) -> DoneWork:
        operation = moving.all_to_all(self._place, outputs, inputs)
        return self._run(operation, read_options(rest, named), outputs)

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
        operation = moving.all_to_all_single(self._place, output, input, *splits)
        return self._run(operation, read_options(rest, named), [output])

    def barrier(self, *rest: Any, **named: Any) -> DoneWork:
        return self._run(self._runner.messages.barrier(), read_options(rest, named), [])

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._runner.send(only(tensors, "send"), dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._runner.receive(only(tensors, "recv"), srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._runner.receive(only(tensors, "recv"), None, tag)

    # The names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def set_timeout(self, timeout: timedelta) -> None:
        self._runner.set_timeout(timeout.total_seconds())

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

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: Any) -> Any:
        return _ABILITIES

    def _start_coalescing(self, device: Any) -> None:
        raise ValueError("The kungfu backend coalesces only without device=. Leave it out.")

    def _close(self, *, abort: bool) -> None:
        store, self._store = self._store, None
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        has_url = getattr(dist.distributed_c10d, "_default_pg_init_method", True)
        is_ours = self is dist.group.WORLD and has_url
        if is_ours and self.rank() == 0 and self.size() > 1 and isinstance(store, dist.TCPStore):
            _kept_stores[:] = [store]
        self._runner.close(abort=abort)
