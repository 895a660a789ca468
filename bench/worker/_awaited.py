"""Times awaited messages or calls between two ranks, on uvloop. KungFu's job introduces them."""

import asyncio
import pkgutil
from collections.abc import Awaitable, Callable
from time import perf_counter_ns
from typing import Any

import uvloop

import kungfu as kf
from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import Buffers
from kungfu.bench.worker._endpoints import CallEndpoint, Endpoint
from kungfu.bench.worker._kungfu import join_kungfu
from kungfu.bench.worker._rank import BenchRank, collector_off, keep_freed_memory
from kungfu.bench.workload import Case, Variant
from kungfu.transport.addresses import resolve

_ENDPOINTS = {
    "router": "_endpoints:RouterEndpoint",
    "call": "_endpoints:RouterCallEndpoint",
    "async_call": "_endpoints:AsyncRouterCallEndpoint",
    "grpc": "_grpc:GrpcEndpoint",
    "uvloop": "_endpoints:StreamEndpoint",
    "zmq": "_zmq:ZmqEndpoint",
}
# From this size on, each library is used in the way that copies least.
_LARGE_BYTES = 64 << 10


class AwaitedRank(BenchRank):
    def __init__(self, library: str, *hosts: str) -> None:
        keep_freed_memory()
        super().__init__(join_kungfu)
        self._run = uvloop.new_event_loop().run_until_complete
        self._endpoint: Endpoint = pkgutil.resolve_name(f"{__package__}.{_ENDPOINTS[library]}")()
        self.version, self.leave = self._endpoint.version, self._leave
        own = self._run(self._endpoint.listen(resolve(hosts[self.rank])[0]))
        theirs = kf.all_gather_object(own)[1 - self.rank]
        self._run_together(self._endpoint.connect(theirs, is_client=self.rank == 1))

    def measure(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        buffers = self._buffers_for(case, "plain")
        with collector_off():
            reply: ControlMessage = self._run_together(self._take_samples(case, buffers, samples))
        return reply

    async def _take_samples(self, case: Case, buffers: Buffers, samples: int) -> ControlMessage:
        """As `take_samples`, but on the loop, whose start and stop must not be timed."""
        inputs = [x.view("uint8").data for x in buffers.inputs]
        outputs = [out.view("uint8").data for out in buffers.outputs]
        starts, ends = [], []
        for _ in range(samples):
            buffers.refill()
            messages = [x if case.nbytes >= _LARGE_BYTES else bytes(x) for x in inputs]
            run = self._calls(case, list(zip(messages, outputs, strict=True)))
            await self._round_trip()
            await self._round_trip()
            starts.append(perf_counter_ns())
            received = await run()
            ends.append(perf_counter_ns())
            await self._round_trip()
            # A library that returns new memory is not charged for a copy that only the check needs.
            for out, message in zip(outputs, received, strict=False):
                out[:] = memoryview(message)
            received.clear()
            buffers.check()
        return {"starts": starts, "ends": ends}

    def _calls(
        self, case: Case, pairs: list[tuple[bytes | memoryview, memoryview]]
    ) -> Callable[[], Awaitable[list[Any]]]:
        """Returns a function that makes one sample's calls, and gives the messages received."""
        endpoint, is_large = self._endpoint, case.nbytes >= _LARGE_BYTES
        if isinstance(endpoint, CallEndpoint):
            endpoint.requests, endpoint.replies = [], iter([x for x, _ in pairs])

            async def ask() -> list[Any]:
                return [await endpoint.call(x) for x, _ in pairs]

            async def answer() -> list[Any]:
                return endpoint.requests  # The handler fills it before the next barrier ends.

            return (ask, answer)[self.rank]
        send = endpoint.send_large if is_large else endpoint.send
        recv, recv_large = endpoint.recv, endpoint.recv_large

        async def ping() -> list[Any]:
            received = []
            for x, out in pairs:
                await send(x)
                received.append(await (recv_large(out) if is_large else recv()))
            return received

        async def pong() -> list[Any]:
            received = []
            for x, out in pairs:
                received.append(await (recv_large(out) if is_large else recv()))
                await send(x)
            return received

        async def stream() -> list[Any]:
            for x, _ in pairs:
                await send(x)
            await recv()
            return []

        async def drain() -> list[Any]:
            received = [await (recv_large(out) if is_large else recv()) for _, out in pairs]
            await send(b"\0")
            return received

        return ((ping, pong) if case.collective == "p2p_latency" else (stream, drain))[self.rank]

    async def _round_trip(self) -> None:
        """A barrier that keeps the loop running."""
        if self.rank == 0:
            await self._endpoint.send(b"\0")
        await self._endpoint.recv()
        if self.rank == 1:
            await self._endpoint.send(b"\0")

    def _run_together(self, work: Awaitable[Any]) -> Any:
        """Runs the loop until both ranks are done, since a last write may still need it."""

        async def finish() -> Any:
            result = await work
            await asyncio.to_thread(self.barrier)
            return result

        return self._run(finish())

    def _leave(self) -> None:
        self._run_together(self._endpoint.close())
        kf.shutdown()
