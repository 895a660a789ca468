"""Brings tensors to the form in which Gloo compares them: a dtype and a number of elements."""

from typing import Any

import torch

from kungfu.collective.layout import RankLayout
from kungfu.transport.arrays import require_plain_tensor

Tensor = Any
Tensors = list[Tensor]


def untracked(tensor: Tensor, *, allow_sparse: bool = False) -> Tensor:
    """A view of the tensor that autograd does not track, since Gloo's writes bypass it too."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # It stands for the result of a functional collective.
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if type(tensor) is not torch.Tensor or not is_dense:
        require_plain_tensor(tensor, allow_sparse=allow_sparse)
    return tensor.data


def flatten(tensor: Tensor) -> Tensor:
    """The tensor in one dimension, which may be a copy. After writing to it, call `write_back`."""
    return untracked(tensor).reshape(-1)


def concatenate(tensors: Tensors) -> Tensor:
    return torch.cat([flatten(tensor) for tensor in tensors])


def write_back(tensor: Tensor, flat: Tensor) -> None:
    """Copies `flat` into `tensor`, unless `flatten` gave a view."""
    if not tensor.is_contiguous() and tensor.data_ptr() != flat.data_ptr():
        split_into([tensor], flat)


def split_into(tensors: Tensors, source: Tensor) -> None:
    """Gives each tensor its share of `source`, which undoes `concatenate`."""
    parts = source.reshape(-1).split([tensor.numel() for tensor in tensors])
    # Inference mode is the one in which every tensor may be overwritten.
    with torch.inference_mode():
        for tensor, part in zip(tensors, parts, strict=True):
            untracked(tensor).copy_(part.view(tensor.shape))


def check_list(call: str, tensors: Tensors, size: int, like: Tensor | None) -> None:
    if len(tensors) != size:
        raise ValueError(
            f"{call} needs a list with a tensor for each of {size} ranks, but got {len(tensors)}"
        )
    for tensor in map(untracked, tensors):
        if like is not None:
            check_size(call, "each tensor of the list", tensor, like, 1)


def check_parts(call: str, parts: Tensors, group: RankLayout, own: Tensor) -> str | None:
    """Checks a list with a part for each rank. Describes the parts if their sizes differ."""
    check_list(call, parts, group.size, None)
    check_size(call, f"entry {group.rank} of the list", parts[group.rank], own, 1)
    if dtypes := {str(part.dtype) for part in parts if part.dtype != own.dtype}:
        raise TypeError(f"{call} needs a list of {own.dtype}, but got {', '.join(sorted(dtypes))}")
    counts = [part.numel() for part in parts]
    return f"{dtype_name(own)} in parts of {counts}" if len(set(counts)) > 1 else None


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def check_size(call: str, what: str, tensor: Tensor, like: Tensor, times: int) -> None:
    count = like.numel() * times
    if tensor.dtype != like.dtype or tensor.numel() != count:
        raise (TypeError if tensor.dtype != like.dtype else ValueError)(
            f"{call} needs {what} to have {count} elements of {like.dtype}, "
            f"but got {tensor.numel()} of {tensor.dtype}"
        )
