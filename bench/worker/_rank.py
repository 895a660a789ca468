"""Runs kungfu-bench's commands, alike for every library. Between them a rank sleeps."""

import contextlib
import ctypes
import gc
import json
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kungfu.bench._control import CONTROL_VARIABLE, ControlChannel, ControlMessage
from kungfu.bench.machine import processor
from kungfu.bench.worker._buffers import Allocate, Buffers, WrongResultError
from kungfu.bench.workload import Case, Variant

if TYPE_CHECKING:
    from kungfu.bench.worker._tensors import Gpu

# Makes all the calls of one sample. Each library spells its calls out, as a user's loop would, so
# that no wrapper of ours is timed with them.
SampleCalls = Callable[[], object]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class JoinedJob(NamedTuple):
    """What every command needs of a library, once it has connected the ranks."""

    rank: int
    size: int
    barrier: Callable[[], object]
    leave: Callable[[], object]


class BenchRank:
    """Each library has a subclass. A command names a method, which returns the reply."""

    version: str
    methods = ""  # by which KungFu copies and reduces on this processor
    allocate_shared: Allocate
    gpu: "Gpu | None" = None

    def __init__(self, join: Callable[[], JoinedJob], device: str = "cpu") -> None:
        if device == "cuda":
            from kungfu.bench.worker._tensors import Gpu

            self.gpu = Gpu()
        self._case: Case | None = None
        self._buffers: dict[str, Buffers] = {}
        before = _status_bytes("VmRSS")
        self.rank, self.size, self.barrier, self.leave = join()
        self._joining_bytes = _status_bytes("VmRSS") - before

    def serve(self) -> int:
        token, *address = json.loads(os.environ[CONTROL_VARIABLE])
        # Ranks under one kernel read the same clock.
        clock = Path("/proc/sys/kernel/random/boot_id").read_text()
        facts = {
            "rank": self.rank,
            "size": self.size,
            "version": self.version,
            "clock": clock,
            "cpus": [*os.sched_getaffinity(0)],
            "processor": processor(),
            "methods": self.methods,
        }
        with contextlib.closing(ControlChannel(_connect(address))) as channel:
            channel.send({"token": token, **facts})
            while (command := channel.receive()) is not None:
                if "case" in command:
                    command["case"] = Case(*command["case"])
                    command["variant"] = Variant(*command["variant"])
                try:
                    reply = getattr(self, command.pop("do"))(**command)
                except Exception as error:
                    is_wrong = isinstance(error, WrongResultError)
                    reply = {"wrong": str(error)} if is_wrong else {"error": traceback.format_exc()}
                    channel.send(reply)
                    # Leaving now would make the other ranks fail, and perhaps be blamed.
                    channel.receive()
                    return 1
                channel.send(reply)
        self.leave()
        return 0

    def bind(self, case: Case, buffers: Buffers, variant: Variant) -> SampleCalls:
        """Returns a function that makes one sample's calls, with all set-up done beforehand."""
        raise NotImplementedError

    def measure(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        buffers = self._buffers_for(case, variant.arrays)
        run, barrier = self.bind(case, buffers, variant), self.barrier
        if self.gpu:
            run, barrier = self.gpu.to_completion(run), self.gpu.to_completion(barrier)
        check = partial(buffers.check, variant.ranks_per_host if variant.compression else ())
        return take_samples(samples, run, barrier, buffers.refill, check)

    def describe_gpu(self) -> ControlMessage:
        assert self.gpu
        return self.gpu.describe()

    def nccl_use(self) -> Any:
        """That of our group. The peers have none."""
        raise NotImplementedError

    def find_path(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        """Which way our calls on CUDA tensors take."""
        from kungfu.native import load_nccl

        before = self.nccl_use().calls
        self.measure(case, variant, samples)
        path = f"NCCL {load_nccl().version}" if self.nccl_use().calls > before else "host"
        return {"path": path, "problem": self.nccl_use().problem}

    def measure_memory(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        """Measures how far the calls raise peak memory. The job must be new, with no past peak."""
        buffers = self._buffers_for(case, variant.arrays)
        self.bind(case, buffers, variant)
        buffers.refill()
        before = _status_bytes("VmRSS")
        self.measure(case, variant, samples)
        peak = _status_bytes("VmHWM") - before
        return {"calling_bytes": peak, "joining_and_calling_bytes": self._joining_bytes + peak}

    def count_sockets(self) -> ControlMessage:
        sockets = set()
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := os.readlink(descriptor)).startswith("socket:"):
                    sockets.add(target)
        return {"sockets": len(sockets) - 1}  # less the control connection

    def _buffers_for(self, case: Case, arrays: str) -> Buffers:
        if case != self._case:
            self._case, self._buffers = case, {}
        if self.gpu and arrays not in self._buffers:
            self._buffers[arrays] = self.gpu.new_buffers(case, self.rank, self.size)
        elif arrays not in self._buffers:
            allocate = self.allocate_shared if arrays == "shared" else np.empty
            self._buffers[arrays] = Buffers(case, self.rank, self.size, allocate)
        return self._buffers[arrays]


def _connect(address: list[Any]) -> socket.socket:
    if len(address) == 1:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address[0])
    else:
        connection = socket.create_connection((address[0], address[1]), timeout=60)
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection


def take_samples(
    samples: int,
    run: SampleCalls,
    barrier: Callable[[], object],
    refill: Callable[[], None] = lambda: None,
    check: Callable[[], None] = lambda: None,
) -> ControlMessage:
    timer_overhead = _timer_overhead()
    starts, ends = [], []
    with collector_off():
        for _ in range(samples):
            refill()
            start, end = _time(run, barrier)
            check()
            starts.append(start)
            ends.append(max(start + 1, end - timer_overhead))
    return {"starts": starts, "ends": ends}


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    gc.collect(0)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def keep_freed_memory() -> None:
    """Otherwise the heap's layout decides whose allocations fault in every sample."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_MMAP_MAX, 0)


def _time(run: SampleCalls, barrier: Callable[[], object]) -> tuple[int, int]:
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
    """Reads a size from /proc/self/status. VmRSS and VmHWM include shared pages once touched."""
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(f"\n{field}:".encode())[2].split()[0]) * 1024
