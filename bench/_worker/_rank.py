"""The harness, which is the same for every library. Between commands a rank sleeps on a socket."""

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

from kungfu.bench._cases import Case
from kungfu.bench._channel import CONTROL_VARIABLE, Channel, Message
from kungfu.bench._worker._adapter import Adapter, Run
from kungfu.bench._worker._buffers import Buffers, WrongResultError
from kungfu.bench._worker._plain_tcp import PlainTcp

_CONNECT_TIMEOUT = 60.0


def serve(rank: "Rank") -> int:
    token, *address = json.loads(os.environ[CONTROL_VARIABLE])
    if len(address) == 1:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address[0])
    else:
        connection = socket.create_connection((address[0], address[1]), _CONNECT_TIMEOUT)
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with contextlib.closing(Channel(connection)) as channel:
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


def load_adapter(library: str) -> Adapter:
    if library == "mpi":
        from kungfu.bench._worker._mpi import MpiAdapter

        return MpiAdapter()
    if library == "gloo":
        from kungfu.bench._worker._gloo import GlooAdapter

        return GlooAdapter()
    from kungfu.bench._worker._kungfu import KungFuAdapter

    return KungFuAdapter()


class Rank:
    """Each public method is a command, and returns the reply."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._case: Case | None = None
        self._buffers: dict[bool, Buffers] = {}
        before = _status_bytes("VmRSS")
        adapter.join()
        self._joining_bytes = _status_bytes("VmRSS") - before

    def describe(self) -> Message:
        return {
            "rank": self.adapter.rank,
            "size": self.adapter.size,
            "version": self.adapter.version(),
            # Ranks under one kernel read the same clock.
            "clock": Path("/proc/sys/kernel/random/boot_id").read_text(),
        }

    def measure(self, case: list[object], variant: Message, samples: int) -> Message:
        buffers, run = self._prepare(Case._make(case), variant)
        return take_samples(samples, run, self.adapter.barrier, buffers.refill, buffers.check)

    def weigh(self, case: list[object], variant: Message, samples: int) -> Message:
        """Meant for a new job, whose peak so far is what it holds now."""
        buffers, _ = self._prepare(Case._make(case), variant)
        buffers.refill()
        before = _status_bytes("VmRSS")
        self.measure(case, variant, samples)
        return {"joining": self._joining_bytes, "calling": _status_bytes("VmHWM") - before}

    def count_sockets(self) -> Message:
        sockets = set()
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := os.readlink(descriptor)).startswith("socket:"):
                    sockets.add(target)
        return {"sockets": len(sockets) - 1}  # less the control connection

    def listen(self, hosts: list[str], timeout: float) -> Message:
        self._plain_tcp = PlainTcp(hosts[self.adapter.rank], timeout)
        return {"address": self._plain_tcp.address}

    def connect(self, host: str, port: int) -> Message:
        if self.adapter.rank < 2:
            self._plain_tcp.connect((host, port) if self.adapter.rank == 0 else None)
        return {}

    def stream(self, nbytes: int, samples: int) -> Message:
        if self.adapter.rank == 0:
            return {"seconds": [self._plain_tcp.send(nbytes) for _ in range(samples)]}
        for _ in range(samples if self.adapter.rank == 1 else 0):
            self._plain_tcp.receive(nbytes)
        return {}

    def _prepare(self, case: Case, variant: Message) -> tuple[Buffers, Run]:
        if case != self._case:
            self._case, self._buffers = case, {}
        shared = variant["arrays"] == "shared"
        if shared not in self._buffers:
            allocate = partial(self.adapter.allocate, shared=shared)
            self._buffers[shared] = Buffers(case, self.adapter.rank, self.adapter.size, allocate)
        return self._buffers[shared], self.adapter.bind(case, self._buffers[shared], variant)


def take_samples(
    samples: int,
    run: Run,
    barrier: Callable[[], None],
    refill: Callable[[], None],
    check: Callable[[], None] = lambda: None,
) -> Message:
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


def _time(run: Run, barrier: Callable[[], None]) -> tuple[int, int]:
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
