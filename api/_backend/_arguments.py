"""Reads arguments in every form that PyTorch's groups take, such as `allreduce(x, op=MAX)`."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from kungfu._backend._operations._tensors import Tensor

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
_KINDS: dict[str, Any] = {
    "op": (dist.ReduceOp, dist.ReduceOp.RedOpType),
    "root": int,
    "timeout": timedelta,
}


def read_options(positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Returns an object with `timeout` and, where the call has them, `reduceOp` and `rootRank`."""
    if len(positional) + len(named) == 1:
        given = positional[0] if positional else named.get("opts")
        if hasattr(given, "timeout"):
            return given
    options = dist.ReduceOptions()
    for name, value in [*((None, value) for value in positional), *named.items()]:
        if value is None:
            continue
        found = [kind for kind in _KINDS if isinstance(value, _KINDS[kind])]
        if not found or name not in (None, found[0]):
            raise TypeError(
                f"expected options, or else op, root and timeout, not {name or value!r}"
            )
        setattr(options, _FIELDS[found[0]], value)
    return options


def sole_entry(tensors: Tensor | list[Any], call: str) -> Any:
    """The one entry of a list that PyTorch passes, or a bare tensor."""
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(
            f"{call} takes one tensor for each rank, but got {len(tensors)}. "
            "Make a call for each, or use its coalesced form."
        )
    return tensors[0]


def sole_list(lists: list[Any], call: str) -> list[Tensor]:
    """The one list in a list of lists, or a bare list of tensors."""
    return list(sole_entry(lists, call) if lists and isinstance(lists[0], list | tuple) else lists)
