"""MPI, through the buffer calls of mpi4py."""

from typing import Any

import numpy as np

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._adapter import Adapter, SampleCalls
from kungfu.bench.worker._buffers import Buffers
from kungfu.bench.workload import Case


class MpiAdapter(Adapter):
    def __init__(self) -> None:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI

        self._mpi: Any = MPI
        self._binding = f"mpi4py {mpi4py.__version__}"

    def join(self) -> None:
        # mpi4py's default, MPI_THREAD_MULTIPLE, would make MPI take locks that it does not need.
        self._mpi.Init_thread(self._mpi.THREAD_SINGLE)
        self._world = self._mpi.COMM_WORLD
        self._world.Set_errhandler(self._mpi.ERRORS_RETURN)
        self.rank, self.size = self._world.rank, self._world.size

    def version(self) -> str:
        name, numbers = self._mpi.get_vendor()
        return f"{name} {'.'.join(map(str, numbers))} ({self._binding})"

    def barrier(self) -> None:
        self._world.Barrier()

    def bind(self, case: Case, buffers: Buffers, variant: ControlMessage) -> SampleCalls:
        world, in_place = self._world, self._mpi.IN_PLACE
        # Naming the type saves mpi4py from working it out at every call.
        datatype = self._mpi.Datatype.fromcode(buffers.inputs[0].dtype.char)
        inputs = [[x, datatype] for x in buffers.inputs]
        pairs = [(x, [out, datatype]) for x, out in zip(inputs, buffers.outputs, strict=True)]
        receipt = np.zeros(1, np.uint8)
        match case.collective, self.rank:
            case "all_reduce", _:
                return lambda: [world.Allreduce(in_place, x) for x in inputs]
            case "broadcast", _:
                return lambda: [world.Bcast(x) for x in inputs]
            case "reduce", 0:
                return lambda: [world.Reduce(in_place, x) for x in inputs]
            case "reduce", _:
                return lambda: [world.Reduce(x, None) for x in inputs]
            case "all_gather", _:
                return lambda: [world.Allgather(x, out) for x, out in pairs]
            case "reduce_scatter", _:
                return lambda: [world.Reduce_scatter_block(x, out) for x, out in pairs]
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
            case _:
                return lambda: ([world.Recv(out, 0) for _, out in pairs], world.Send(receipt, 0))

    def leave(self) -> None:
        self._mpi.Finalize()
