"""The collectives, each written once. The blocking, handle and awaited forms all run these."""

from kungfu.collective.operations._control import (
    all_gather_object,
    barrier,
    broadcast_object,
    consensus,
)
from kungfu.collective.operations._data_movement import (
    all_gather,
    all_to_all,
    broadcast,
    gather,
    scatter,
)
from kungfu.collective.operations._reductions import (
    all_reduce,
    grouped_all_reduce,
    reduce,
    reduce_scatter,
)
from kungfu.collective.operations._request import EngineRequest, Operation, refusal, share_numbers
from kungfu.collective.operations._signature import Signature, hash_text, mismatch_error

__all__ = [
    "EngineRequest",
    "Operation",
    "Signature",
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
    "hash_text",
    "mismatch_error",
    "reduce",
    "reduce_scatter",
    "refusal",
    "scatter",
    "share_numbers",
]
