"""KungFu, through its public blocking and handle calls."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import psutil

import kungfu as kf
from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import Buffers
from kungfu.bench.worker._rank import BenchRank, JoinedJob, SampleCalls, take_samples
from kungfu.bench.workload import Case, Variant
from kungfu.collective import Tuning
from kungfu.native import describe_methods, ffi, lib

_BUSY_STEPS = 4000  # about 100 microseconds of bytecode


def join_kungfu() -> JoinedJob:
    kf.init()
    return JoinedJob(kf.rank(), kf.size(), kf.barrier, kf.shutdown)


class KungFuRank(BenchRank):
    version = f"KungFu {version('kungfu-collective')}"

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(join_kungfu, device)
        self.allocate_shared, self.methods = kf.empty, describe_methods()
        self._choice: object = None

    def nccl_use(self) -> Any:
        return kf.nccl_use()

    def count_sent(self, interface: str) -> ControlMessage:
        return {"bytes": psutil.net_io_counters(pernic=True)[interface].bytes_sent}

    def measure(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        if variant.calls != "limit":
            return super().measure(case, variant, samples)
        buffers = self._buffers_for(case, variant.arrays)
        memory = ffi.from_buffer(buffers.pool.view(np.uint8))
        twice = ffi.new("kf_operand[]", [(memory, lib.KF_UINT8)] * 2)
        rewrite = partial(lib.kf_reduce, memory, lib.KF_UINT8, twice, 2, len(memory), lib.KF_MAX, 1)
        return take_samples(samples, rewrite, self.barrier, buffers.refill)

    def bind(self, case: Case, buffers: Buffers, variant: Variant) -> SampleCalls:
        strategy, thresholds = choice = variant.strategy, variant.thresholds
        if strategy is not None and choice != self._choice:
            kf.set_strategy(strategy, tuning=Tuning(**thresholds) if thresholds else None)
            self._choice = choice
        collective = case.collective
        has_input = self.rank == 0 or collective != "scatter"
        has_output = self.rank == 0 or collective not in ("reduce", "gather")
        pairs: list[tuple[Any, Any]] = [
            (x if has_input else None, out if has_output else None)
            for x, out in zip(buffers.inputs, buffers.outputs, strict=True)
        ]
        receipt = np.zeros(1, np.uint8)
        send: Callable[..., object] = kf.send
        match collective, self.rank:
            case "p2p_latency", 0:
                return lambda: [(send(x, 1), kf.recv(1, out=out)) for x, out in pairs]
            case "p2p_latency", _:
                return lambda: [(kf.recv(0, out=out), send(x, 0)) for x, out in pairs]
            case "p2p_bandwidth", 0:
                return lambda: ([send(x, 1) for x, _ in pairs], kf.recv(1, out=receipt))
            case "p2p_bandwidth", _:
                return lambda: ([kf.recv(0, out=out) for _, out in pairs], send(receipt, 0))
            case "p2p_rate", 0:
                return lambda: (
                    kf.wait_all([kf.send_async(x, 1) for x, _ in pairs]),
                    kf.recv(1, out=receipt),
                )
            case "p2p_rate", _:
                return lambda: (
                    kf.wait_all([kf.recv_async(0, out=out) for _, out in pairs]),
                    send(receipt, 0),
                )

        call, submit = getattr(kf, collective), getattr(kf, f"{collective}_async")
        if variant.compression or case.op != "sum":
            option = (
                {"compression": variant.compression} if variant.compression else {"op": case.op}
            )
            call, submit = (partial(f, **option) for f in (call, submit))
        named = [(x, out, f"bench/{index}") for index, (x, out) in enumerate(pairs)]
        match variant.calls:
            case "blocking":
                return lambda: [call(x, out=out) for x, out in pairs]
            case "named":
                return lambda: [call(x, out=out, name=name) for x, out, name in named]
            case "async" if case.model:
                return lambda: [h.wait() for h in [submit(x, out=y, name=n) for x, y, n in named]]
            case "async":
                return lambda: [submit(x, out=out, name=name).wait() for x, out, name in named]
            case "busy" if case.model:
                return lambda: [_work_until(h) for h in [submit(x, out=y) for x, y in pairs]]
            case _:
                return lambda: [_work_until(submit(x, out=out)) for x, out in pairs]


def _work_until(handle: Any) -> Any:
    """Runs pure Python, which holds the GIL, until the call has ended. Returns its result."""
    while not handle.done():
        total = 0
        for step in range(_BUSY_STEPS):
            total += step
    return handle.wait()
