"""The interface through which a rank uses the library that it measures."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import Array, Buffers
from kungfu.bench.workload import Case

# Makes all the calls of one sample. Each library spells its calls out, as a user's loop would, so
# that no wrapper of ours is timed with them.
SampleCalls = Callable[[], object]


class Adapter(ABC):
    """Making one imports its library. `join` then connects the ranks."""

    rank: int
    size: int

    @abstractmethod
    def join(self) -> None: ...

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def bind(self, case: Case, buffers: Buffers, variant: ControlMessage) -> SampleCalls:
        """Does all that can be done before the timer starts."""

    @abstractmethod
    def leave(self) -> None: ...

    def allocate(self, count: int, dtype: np.dtype[Any], *, shared: bool) -> Array:
        return np.empty(count, dtype)
