"""KungFu, through its public blocking and handle calls."""

from importlib.metadata import version
from typing import Any

import numpy as np

import kungfu as kf
from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._adapter import Adapter, SampleCalls
from kungfu.bench.worker._buffers import Array, Buffers
from kungfu.bench.workload import Case
from kungfu.collective import Tuning

_BUSY_STEPS = 4000  # about 100 microseconds of bytecode


class KungFuAdapter(Adapter):
    def __init__(self) -> None:
        self._choice: tuple[str | None, ControlMessage | None] = None, None

    def join(self) -> None:
        kf.init()
        self.rank, self.size = kf.rank(), kf.size()

    def version(self) -> str:
        return kungfu_version()

    def barrier(self) -> None:
        kf.barrier()

    def allocate(self, count: int, dtype: np.dtype[Any], *, shared: bool) -> Array:
        array: Array = kf.empty(count, dtype) if shared else np.empty(count, dtype)
        return array

    def bind(self, case: Case, buffers: Buffers, variant: ControlMessage) -> SampleCalls:
        self._choose(variant["strategy"], variant["thresholds"])
        collective, has_both = case.collective, self.rank == 0
        pairs: list[tuple[Any, Any]] = [
            (
                x if has_both or collective != "scatter" else None,
                out if has_both or collective not in ("reduce", "gather") else None,
            )
            for x, out in zip(buffers.inputs, buffers.outputs, strict=True)
        ]
        receipt = np.zeros(1, np.uint8)
        match collective, self.rank:
            case "p2p_latency", 0:
                return lambda: [(kf.send(x, 1), kf.recv(1, out=out)) for x, out in pairs]
            case "p2p_latency", _:
                return lambda: [(kf.recv(0, out=out), kf.send(x, 0)) for x, out in pairs]
            case "p2p_bandwidth", 0:
                return lambda: ([kf.send(x, 1) for x, _ in pairs], kf.recv(1, out=receipt))
            case "p2p_bandwidth", _:
                return lambda: ([kf.recv(0, out=out) for _, out in pairs], kf.send(receipt, 0))

        call, submit = getattr(kf, collective), getattr(kf, f"{collective}_async")
        named = [(x, out, f"bench/{index}") for index, (x, out) in enumerate(pairs)]
        match variant["calls"]:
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

    def leave(self) -> None:
        kf.shutdown()

    def _choose(self, strategy: str | None, thresholds: ControlMessage | None) -> None:
        if strategy is not None and (strategy, thresholds) != self._choice:
            if thresholds is None:
                kf.set_strategy(strategy)
            else:
                kf.set_strategy(strategy, tuning=Tuning(**thresholds))
            self._choice = strategy, thresholds


def kungfu_version() -> str:
    return f"KungFu {version('kungfu-collective')}"


def _work_until(handle: Any) -> Any:
    """Never gives up the GIL of its own accord until the call has ended."""
    while not handle.done():
        total = 0
        for step in range(_BUSY_STEPS):
            total += step
    return handle.wait()
