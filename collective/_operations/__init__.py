"""The collectives, each written once. The blocking, handle and awaited forms all run these."""

from kungfu.collective._operations._agreeing import (
    all_gather_object,
    barrier,
    broadcast_object,
    consensus,
)
from kungfu.collective._operations._moving import (
    all_gather,
    all_to_all,
    broadcast,
    gather,
    scatter,
)
from kungfu.collective._operations._reducing import (
    all_reduce,
    grouped_all_reduce,
    reduce,
    reduce_scatter,
)
from kungfu.collective._operations._request import Operation, Place, Request, refusal

__all__ = [
    "Operation",
    "Place",
    "Request",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "broadcast_object",
    "consensus",
    "gather",
    "grouped_all_reduce",
    "reduce",
    "reduce_scatter",
    "refusal",
    "scatter",
]
