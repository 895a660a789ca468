"""What is timed: cases, and the models that some of them come from.

A *case* is one collective on one size or model. A *sample* is one reading of the timer, around a
few calls that each have buffers of their own, so that every result is there to check afterwards.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kungfu.bench.units import spell_size

__all__ = ["COLLECTIVES", "DTYPES", "OPS", "Case", "resnet50"]

Shape = tuple[int, ...]

ELEMENTWISE = ("all_reduce", "broadcast", "reduce")
# These cut their largest buffer into one block for each rank.
BLOCKWISE = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
COLLECTIVES = ELEMENTWISE + BLOCKWISE
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
OPS = ("sum", "avg", "min", "max", "prod")
POINT_TO_POINT = ("p2p_latency", "p2p_bandwidth", "p2p_rate")
# Some ranks may return from these before others have begun.
ONE_WAY = ("broadcast", "reduce", "gather", "scatter")

# Bytes per element, and the whole number up to which the type counts exactly.
DTYPES = {
    "float32": (4, 2**24),
    "float64": (8, 2**53),
    "float16": (2, 2**11),
    "bfloat16": (2, 2**8),
    "int8": (1, 2**7 - 1),
    "uint8": (1, 2**8 - 1),
    "int32": (4, 2**31 - 1),
    "int64": (8, 2**63 - 1),
}

_MOST_CALLS_PER_SAMPLE = 32
# A sample's buffers stay in cache together, as one buffer would that is used again and again.
_SAMPLE_BYTES = 128 << 10
_STREAM_BYTES = 16 << 20
_WINDOW = 64  # messages in flight, as in OSU's message-rate test
# So that the receipt is a small part of a stream of small messages.
_LONGEST_STREAM = 1024


class Case(NamedTuple):
    collective: str
    dtype: str
    # The largest buffer of one call, or all of a model's tensors.
    elements: int
    model: str | None = None
    op: str = "sum"

    @classmethod
    def of_size(cls, collective: str, dtype: str, nbytes: int, ranks: int) -> "Case":
        """Rounds up to whole elements and whole blocks."""
        blocks = ranks if collective in BLOCKWISE else 1
        return cls(collective, dtype, -(-nbytes // (blocks * DTYPES[dtype][0])) * blocks)

    @classmethod
    def of_model(cls, collective: str, dtype: str, model: str) -> "Case":
        return cls(collective, dtype, sum(map(math.prod, MODELS[model]())), model)

    @property
    def nbytes(self) -> int:
        return self.elements * DTYPES[self.dtype][0]

    @property
    def label(self) -> str:
        return self.model or spell_size(self.nbytes)

    @property
    def repeats(self) -> int:
        """How many times one sample runs the case."""
        if self.model or self.collective in ONE_WAY:
            return 1
        in_cache, in_stream = _SAMPLE_BYTES // self.nbytes, _STREAM_BYTES // self.nbytes
        if self.collective == "p2p_rate":
            return max(1, min(_WINDOW, in_stream))
        if self.collective == "p2p_bandwidth":
            return max(1, min(_MOST_CALLS_PER_SAMPLE, in_stream), min(_LONGEST_STREAM, in_cache))
        return max(1, min(_MOST_CALLS_PER_SAMPLE, in_cache))

    @property
    def operations(self) -> int:
        """What a sample's time is divided by. A round trip is two messages."""
        return self.repeats * (2 if self.collective == "p2p_latency" else 1)

    def shapes(self) -> list[Shape]:
        return MODELS[self.model]() if self.model else [(self.elements,)] * self.repeats

    def bus_factor(self, ranks: int) -> float:
        """The bytes that the best algorithm moves over a rank's link, for each byte of the case."""
        if self.collective == "all_reduce":
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.collective in BLOCKWISE else 1.0


class Variant(NamedTuple):
    """How KungFu makes its calls: by which strategy, on which arrays, and in which form."""

    strategy: str | None = None  # None leaves the job's own
    arrays: str = "plain"
    calls: str = "blocking"  # or "limit", which only reads and writes the buffers
    thresholds: dict[str, Any] | None = None
    compression: str | None = None
    ranks_per_host: Sequence[int] = ()  # on which the error of a compression depends


def resnet50() -> list[Shape]:
    """The shapes of its gradients, in the order of its parameters."""

    def normalised_convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes = normalised_convolution(3, 64, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += normalised_convolution(channels, width, 1)
            shapes += normalised_convolution(width, width, 3)
            shapes += normalised_convolution(width, 4 * width, 1)
            if block == 0:  # the shortcut, which changes the number of channels
                shapes += normalised_convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


MODELS: dict[str, Callable[[], list[Shape]]] = {"resnet50": resnet50}

# The model of --train is a stack of square linear layers.
TRAINED_LAYERS = 24
TRAINED_BATCH = 8
MICROBATCHES = 8  # in a step of --pipeline, each of TRAINED_BATCH rows
# What ends each stage of a round of --elastic.
ELASTIC_ROUND = ("shrink", "grow", "kill", "grow")
