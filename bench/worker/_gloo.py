"""Gloo, through torch.distributed, on tensors that share the harness's buffers."""

from typing import Any

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._adapter import Adapter, SampleCalls
from kungfu.bench.worker._buffers import Array, Buffers
from kungfu.bench.workload import Case


class GlooAdapter(Adapter):
    def __init__(self, backend: str = "gloo") -> None:
        import torch.distributed

        self._torch, self._backend = torch, backend

    def join(self) -> None:
        self._torch.distributed.init_process_group(self._backend)
        self.rank = self._torch.distributed.get_rank()
        self.size = self._torch.distributed.get_world_size()

    def version(self) -> str:
        return f"Gloo (torch {self._torch.__version__})"

    def barrier(self) -> None:
        self._torch.distributed.barrier()

    def bind(self, case: Case, buffers: Buffers, variant: ControlMessage) -> SampleCalls:
        dist = self._torch.distributed
        inputs = [self._as_tensor(x) for x in buffers.inputs]
        pairs = list(zip(inputs, map(self._as_tensor, buffers.outputs), strict=True))
        receipt = self._torch.zeros(1, dtype=self._torch.uint8)
        match case.collective, self.rank:
            case "all_reduce", _:
                return lambda: [dist.all_reduce(x) for x in inputs]
            case "broadcast", _:
                return lambda: [dist.broadcast(x, 0) for x in inputs]
            case "reduce", _:
                return lambda: [dist.reduce(x, 0) for x in inputs]
            case "all_gather", _:
                # Newer releases warn at every call by the older name.
                gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                flat = [(x, out.view(-1)) for x, out in pairs]
                return lambda: [gather(out, x) for x, out in flat]
            case "reduce_scatter", _:
                scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
                return lambda: [scatter(out, x) for x, out in pairs]
            case "all_to_all", _:
                return lambda: [dist.all_to_all_single(out, x) for x, out in pairs]
            case "gather", _:
                targets = [(x, list(out) or None) for x, out in pairs]
                return lambda: [dist.gather(x, blocks, 0) for x, blocks in targets]
            case "scatter", _:
                sources = [(list(x) or None, out) for x, out in pairs]
                return lambda: [dist.scatter(out, blocks, 0) for blocks, out in sources]
            case "p2p_latency", 0:
                return lambda: [(dist.send(x, 1), dist.recv(out, 1)) for x, out in pairs]
            case "p2p_latency", _:
                return lambda: [(dist.recv(out, 0), dist.send(x, 0)) for x, out in pairs]
            case "p2p_bandwidth", 0:
                return lambda: ([dist.send(x, 1) for x in inputs], dist.recv(receipt, 1))
            case _:
                return lambda: ([dist.recv(out, 0) for _, out in pairs], dist.send(receipt, 0))

    def leave(self) -> None:
        self._torch.distributed.destroy_process_group()

    def _as_tensor(self, array: Array) -> Any:
        if array.dtype.name == "bfloat16":
            return self._torch.from_numpy(array.view("int16")).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)
