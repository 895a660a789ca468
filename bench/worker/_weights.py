"""A rank of `kungfu-bench --weights`. Rank 0 publishes, and the others subscribe.

Each number of subscribers has a publisher of its own, so that they can take turns. Each step is a
command, so a rank that has nothing to do sleeps, and no barrier runs beside what is timed.
"""

import contextlib
import time
from time import perf_counter_ns

import numpy as np

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import WrongResultError, numpy_type
from kungfu.bench.worker._kungfu import KungFuRank
from kungfu.bench.worker._rank import collector_off
from kungfu.transport import join_address
from kungfu.transport.addresses import resolve
from kungfu.weights import Publisher, Subscriber

# By then the subscribers are asleep in `update`, and take no CPU from `publish`.
_PUBLISH_AFTER_NS = 50_000_000


class WeightsRank(KungFuRank):
    def __init__(self, timeout: str, *hosts: str) -> None:
        super().__init__()
        self._timeout = float(timeout)
        self._address = join_address(resolve(hosts[self.rank])[0], 0)
        self._ends: dict[int, Publisher | Subscriber] = {}  # by the number of subscribers
        self._open = contextlib.ExitStack()
        self._open.callback(self.leave)
        self.leave = self._open.close
        self._version = 0

    def listen(self, subscribers: int) -> ControlMessage:
        if self.rank != 0:
            return {}
        self._ends[subscribers] = publisher = self._open.enter_context(Publisher(self._address))
        return {"address": publisher.address}

    def subscribe(self, subscribers: int, address: str) -> ControlMessage:
        if 0 < self.rank <= subscribers:
            subscriber = Subscriber(address, address=self._address)
            self._ends[subscribers] = self._open.enter_context(subscriber)
        end, deadline = self._ends.get(subscribers), time.monotonic() + self._timeout
        while isinstance(end, Publisher) and end.subscribers < subscribers:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {end.subscribers} of {subscribers} subscribers connected")
            time.sleep(0.01)
        return {}

    def allocate(self, dtype: str, elements: int) -> ControlMessage:
        self._dtype = numpy_type(dtype)
        # Unsigned, so that the comparison is of bits, which NaNs pass too.
        self._expected = np.zeros(elements, f"u{self._dtype.itemsize}")
        self._received = np.zeros_like(self._expected)
        return {}

    def prepare(self, subscribers: int, changed: float) -> ControlMessage:
        """Works out the next version alone, by changing that share of the last one's values."""
        self._version += 1
        self._end = self._ends.get(subscribers)
        if self._end is not None:
            random, bits = np.random.default_rng(self._version), self._expected
            highest = np.iinfo(bits.dtype).max
            if changed == 1:
                bits[:] = random.integers(0, highest, len(bits), bits.dtype, endpoint=True)
            else:
                places = random.choice(len(bits), max(1, round(changed * len(bits))), replace=False)
                bits[places] ^= random.integers(1, highest, len(places), bits.dtype, endpoint=True)
        return {}

    def transfer(self) -> ControlMessage:
        if (end := self._end) is None:
            return {}
        state = {"weight": (self._received if self.rank else self._expected).view(self._dtype)}
        with collector_off():
            if isinstance(end, Publisher):
                time.sleep(_PUBLISH_AFTER_NS / 1e9)
                start = perf_counter_ns()
                version = end.publish(state, self._version)
            else:
                start = perf_counter_ns() + _PUBLISH_AFTER_NS  # for hosts with no common clock
                version = end.update(state, self._timeout)
            times = {"start": start, "end": perf_counter_ns()}
        if version != self._version:
            raise WrongResultError(f"the version is {version}, but should be {self._version}")
        return times

    def check(self) -> ControlMessage:
        if isinstance(self._end, Subscriber) and (wrong := self._received != self._expected).any():
            index = int(wrong.argmax())
            raise WrongResultError(
                f"element {index} has the bits {self._received[index]:#x}, "
                f"but should have {self._expected[index]:#x}"
            )
        return {}

    def time_copy(self) -> ControlMessage:
        start = perf_counter_ns()
        if self.rank == 0:
            np.copyto(self._received, self._expected)
        return {"seconds": (perf_counter_ns() - start) / 1e9}
