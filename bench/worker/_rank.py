"""Runs kungfu-bench's commands, alike for every library. Between them a rank sleeps."""

import contextlib
import gc
import json
import os
import socket
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter_ns

from kungfu.bench._control import CONTROL_VARIABLE, ControlChannel, ControlMessage
from kungfu.bench.worker._adapter import Adapter, SampleCalls
from kungfu.bench.worker._buffers import Buffers, WrongResultError
from kungfu.bench.worker._plain_tcp import PlainTcpCommands
from kungfu.bench.workload import Case

_CONNECT_TIMEOUT = 60.0


def serve(rank: "BenchRank") -> int:
    token, *address = json.loads(os.environ[CONTROL_VARIABLE])
    if len(address) == 1:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address[0])
    else:
        connection = socket.create_connection((address[0], address[1]), _CONNECT_TIMEOUT)
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with contextlib.closing(ControlChannel(connection)) as channel:
        channel.send({"token": token, **rank.describe()})
        while (command := channel.receive()) is not None:
            try:
                reply = getattr(rank, command.pop("do"))(**command)
            except Exception as error:
                is_wrong = isinstance(error, WrongResultError)
                channel.send(
                    {"wrong": str(error)} if is_wrong else {"error": traceback.format_exc()}
                )
                # Leaving now would make the other ranks fail, and perhaps be blamed.
                channel.receive()
                return 1
            channel.send(reply)
    rank.adapter.leave()
    return 0


class BenchRank(PlainTcpCommands):
    """Each public method is a command, and returns the reply."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._case: Case | None = None
        self._buffers: dict[bool, Buffers] = {}
        before = _status_bytes("VmRSS")
        adapter.join()
        self._joining_bytes = _status_bytes("VmRSS") - before

    def describe(self) -> ControlMessage:
        return {
            "rank": self.adapter.rank,
            "size": self.adapter.size,
            "version": self.adapter.version(),
            # Ranks under one kernel read the same clock.
            "clock": Path("/proc/sys/kernel/random/boot_id").read_text(),
        }

    def measure(self, case: list[object], variant: ControlMessage, samples: int) -> ControlMessage:
        buffers, run = self._prepare(Case._make(case), variant)
        return take_samples(samples, run, self.adapter.barrier, buffers.refill, buffers.check)

    def measure_memory(
        self, case: list[object], variant: ControlMessage, samples: int
    ) -> ControlMessage:
        """The extra peak of the calls. Meant for a new job, whose peak is what it holds now."""
        buffers, _ = self._prepare(Case._make(case), variant)
        buffers.refill()
        before = _status_bytes("VmRSS")
        self.measure(case, variant, samples)
        return {"joining": self._joining_bytes, "calling": _status_bytes("VmHWM") - before}

    def count_sockets(self) -> ControlMessage:
        sockets = set()
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := os.readlink(descriptor)).startswith("socket:"):
                    sockets.add(target)
        return {"sockets": len(sockets) - 1}  # less the control connection

    def _prepare(self, case: Case, variant: ControlMessage) -> tuple[Buffers, SampleCalls]:
        if case != self._case:
            self._case, self._buffers = case, {}
        shared = variant["arrays"] == "shared"
        if shared not in self._buffers:
            allocate = partial(self.adapter.allocate, shared=shared)
            self._buffers[shared] = Buffers(case, self.adapter.rank, self.adapter.size, allocate)
        return self._buffers[shared], self.adapter.bind(case, self._buffers[shared], variant)


def take_samples(
    samples: int,
    run: SampleCalls,
    barrier: Callable[[], None],
    refill: Callable[[], None],
    check: Callable[[], None] = lambda: None,
) -> ControlMessage:
    timer_overhead = _timer_overhead()
    starts, ends = [], []
    gc.collect(0)
    gc.disable()
    try:
        for _ in range(samples):
            refill()
            start, end = _time(run, barrier)
            check()
            starts.append(start)
            ends.append(max(start + 1, end - timer_overhead))
    finally:
        gc.enable()
    return {"starts": starts, "ends": ends}


def _time(run: SampleCalls, barrier: Callable[[], None]) -> tuple[int, int]:
    # The first barrier waits for the slowest refill, perhaps asleep. The second lines ranks up.
    barrier()
    barrier()
    start = perf_counter_ns()
    run()
    end = perf_counter_ns()
    # A rank that began to check would take a core or memory bandwidth from those still timed.
    barrier()
    return start, end


def _timer_overhead() -> int:
    """The least that a sample of no calls takes, in nanoseconds."""
    nothing: list[None] = []
    empty_samples = (_time(lambda: [x for x in nothing], lambda: None) for _ in range(32))  # noqa: C416
    return min(end - start for start, end in empty_samples)


def _status_bytes(field: str) -> int:
    """VmRSS and its peak, VmHWM, count every shared page that this process has touched."""
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(f"\n{field}:".encode())[2].split()[0]) * 1024
