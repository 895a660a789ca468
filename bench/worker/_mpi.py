"""MPI, through the buffer calls of mpi4py."""

from typing import Any

import mpi4py
import numpy as np

from kungfu.bench.worker._buffers import Buffers
from kungfu.bench.worker._rank import BenchRank, JoinedJob, SampleCalls
from kungfu.bench.workload import Case, Variant

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402


def _join_mpi() -> JoinedJob:
    # mpi4py's default, MPI_THREAD_MULTIPLE, would make MPI take locks that it does not need.
    MPI.Init_thread(MPI.THREAD_SINGLE)
    world = MPI.COMM_WORLD
    world.Set_errhandler(MPI.ERRORS_RETURN)
    return JoinedJob(world.rank, world.size, world.Barrier, MPI.Finalize)


class MpiRank(BenchRank):
    def __init__(self) -> None:
        super().__init__(_join_mpi)
        name, numbers = MPI.get_vendor()
        self.version = f"{name} {'.'.join(map(str, numbers))} (mpi4py {mpi4py.__version__})"

    def bind(self, case: Case, buffers: Buffers, variant: Variant) -> SampleCalls:
        world: Any = MPI.COMM_WORLD
        in_place, op = MPI.IN_PLACE, getattr(MPI, case.op.upper())
        # Naming the type saves mpi4py from working it out at every call.
        datatype = MPI.Datatype.fromcode(buffers.inputs[0].dtype.char)
        inputs = [[x, datatype] for x in buffers.inputs]
        pairs = [(x, [out, datatype]) for x, out in zip(inputs, buffers.outputs, strict=True)]
        receipt = np.zeros(1, np.uint8)
        match case.collective, self.rank:
            case "all_reduce", _:
                return lambda: [world.Allreduce(in_place, x, op) for x in inputs]
            case "broadcast", _:
                return lambda: [world.Bcast(x) for x in inputs]
            case "reduce", 0:
                return lambda: [world.Reduce(in_place, x, op) for x in inputs]
            case "reduce", _:
                return lambda: [world.Reduce(x, None, op) for x in inputs]
            case "all_gather", _:
                return lambda: [world.Allgather(x, out) for x, out in pairs]
            case "reduce_scatter", _:
                return lambda: [world.Reduce_scatter_block(x, out, op) for x, out in pairs]
            case "all_to_all", _:
                return lambda: [world.Alltoall(x, out) for x, out in pairs]
            case "gather", _:
                return lambda: [world.Gather(x, out) for x, out in pairs]
            case "scatter", _:
                return lambda: [world.Scatter(x, out) for x, out in pairs]
            case "p2p_latency", 0:
                return lambda: [(world.Send(x, 1), world.Recv(out, 1)) for x, out in pairs]
            case "p2p_latency", _:
                return lambda: [(world.Recv(out, 0), world.Send(x, 0)) for x, out in pairs]
            case "p2p_bandwidth", 0:
                return lambda: ([world.Send(x, 1) for x in inputs], world.Recv(receipt, 1))
            case "p2p_bandwidth", _:
                return lambda: ([world.Recv(out, 0) for _, out in pairs], world.Send(receipt, 0))
            case "p2p_rate", 0:
                return lambda: (
                    MPI.Request.Waitall([world.Isend(x, 1) for x in inputs]),
                    world.Recv(receipt, 1),
                )
            case _:
                return lambda: (
                    MPI.Request.Waitall([world.Irecv(out, 0) for _, out in pairs]),
                    world.Send(receipt, 0),
                )
