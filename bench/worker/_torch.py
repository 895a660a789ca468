"""torch.distributed, on Gloo, NCCL or our backend. Its tensors share the harness's buffers."""

from functools import partial
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

from kungfu.bench.worker._buffers import Buffers
from kungfu.bench.worker._rank import BenchRank, JoinedJob, SampleCalls
from kungfu.bench.worker._tensors import as_tensor
from kungfu.bench.workload import Case, Variant


def join_torch(backend: str) -> JoinedJob:
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    return JoinedJob(rank, size, dist.barrier, dist.destroy_process_group)


class GlooRank(BenchRank):
    backend = "gloo"
    version = f"Gloo (torch {torch.__version__})"

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(lambda: join_torch(self.backend), device)

    def bind(self, case: Case, buffers: Buffers, variant: Variant) -> SampleCalls:
        inputs = [as_tensor(x) for x in buffers.inputs]
        pairs = list(zip(inputs, map(as_tensor, buffers.outputs), strict=True))
        receipt = inputs[0].new_zeros(1, dtype=torch.uint8)
        op = getattr(dist.ReduceOp, "PRODUCT" if case.op == "prod" else case.op.upper())
        match case.collective, self.rank:
            case "all_reduce", _:
                return lambda: [dist.all_reduce(x, op) for x in inputs]
            case "broadcast", _:
                return lambda: [dist.broadcast(x, 0) for x in inputs]
            case "reduce", _:
                return lambda: [dist.reduce(x, 0, op) for x in inputs]
            case "all_gather", _:
                # Newer releases warn at every call by the older name.
                gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                flat = [(x, out.view(-1)) for x, out in pairs]
                return lambda: [gather(out, x) for x, out in flat]
            case "reduce_scatter", _:
                scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
                return lambda: [scatter(out, x, op) for x, out in pairs]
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
            case "p2p_bandwidth", _:
                return lambda: ([dist.recv(out, 0) for _, out in pairs], dist.send(receipt, 0))
            case "p2p_rate", 0:
                return lambda: (
                    [work.wait() for work in [dist.isend(x, 1) for x in inputs]],
                    dist.recv(receipt, 1),
                )
            case _:
                return lambda: (
                    [work.wait() for work in [dist.irecv(out, 0) for _, out in pairs]],
                    dist.send(receipt, 0),
                )


class BackendRank(GlooRank):
    backend = "kungfu"
    version = f"KungFu {version('kungfu-collective')} (torch {torch.__version__})"

    def nccl_use(self) -> Any:
        return dist.group.WORLD.nccl_use()


class NcclRank(GlooRank):
    backend = "nccl"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.barrier = partial(dist.barrier, device_ids=[torch.cuda.current_device()])
        number = ".".join(map(str, torch.cuda.nccl.version()[:3]))
        self.version = f"NCCL {number} (torch {torch.__version__})"
