"""KungFu: collective communication for distributed training.

    import kungfu as kf
    total = kf.all_reduce(x)

Names load on first use, so that the launcher and `kungfu.transport` do not pay for the rest.
"""

# ruff: noqa: F403, F405

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kungfu import elastic as elastic
    from kungfu._core import Group, Handle, Queue
    from kungfu._core._functions import *
    from kungfu.collective import (
        CollectiveTimeoutError,
        MismatchError,
        NotSavedError,
        PeerLostError,
    )
    from kungfu.native import KungFuError

__all__ = [
    "CollectiveTimeoutError",
    "Group",
    "Handle",
    "KungFuError",
    "MismatchError",
    "NotSavedError",
    "PeerLostError",
    "Queue",
    "all_gather",
    "all_gather_async",
    "all_gather_object",
    "all_gather_object_async",
    "all_reduce",
    "all_reduce_async",
    "all_to_all",
    "all_to_all_async",
    "barrier",
    "barrier_async",
    "broadcast",
    "broadcast_async",
    "broadcast_object",
    "broadcast_object_async",
    "consensus",
    "consensus_async",
    "empty",
    "gather",
    "gather_async",
    "get",
    "get_async",
    "grouped_all_reduce",
    "grouped_all_reduce_async",
    "init",
    "local_rank",
    "local_size",
    "new_group",
    "new_queue",
    "on_control",
    "ping",
    "ping_async",
    "put",
    "put_async",
    "rank",
    "recv",
    "recv_async",
    "reduce",
    "reduce_async",
    "reduce_scatter",
    "reduce_scatter_async",
    "request",
    "request_async",
    "save",
    "save_async",
    "scatter",
    "scatter_async",
    "send",
    "send_async",
    "send_control",
    "send_control_async",
    "sendrecv",
    "sendrecv_async",
    "set_strategy",
    "shutdown",
    "size",
]

# The modules that define those names, as imported above.
_SOURCES = "native", "collective", "_core", "_core._functions"

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "elastic":
            return import_module("kungfu.elastic")
        if name not in __all__:
            raise AttributeError(f"module 'kungfu' has no attribute {name!r}")
        found = {}
        for source in _SOURCES:
            found |= vars(import_module(f"kungfu.{source}"))
        for public in __all__:
            globals().setdefault(public, found[public])
        # While this hook exists, every `kf.name` takes the interpreter's slow path.
        globals().pop("__getattr__", None)
        # So `kf.elastic` must exist by then. It is cheap, since its own names load on first use.
        import_module("kungfu.elastic")
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
