"""Writes values into a tensor of any layout, in place where that is possible."""

from typing import Any

import torch

from kungfu._frameworks._torch_tensors import is_dense, take_apart
from kungfu.torch._checks._checksum import deep_checksum


def overwrite(own: Any, value: Any, *, may_rebind: bool = True) -> bool:
    """Gives `own` those values. Where its memory cannot hold them, it gets other memory.

    That would not reach the tensor that `own` was detached from. So without `may_rebind`, the
    result is False.
    """
    with torch.inference_mode(own.is_inference()), torch.no_grad():
        value = value.to(own.device)
        if is_dense(own):
            target, source = own.detach(), value
            for axis, (length, stride) in enumerate(zip(own.shape, own.stride(), strict=True)):
                if length and not stride:
                    target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
            target.copy_(source)
            if own.is_contiguous():
                return True
        elif not may_rebind:
            _write_parts(own, value)
        if deep_checksum(own) == deep_checksum(value):
            return True
        if not may_rebind:
            return False
        if is_dense(own) or own.is_sparse or own.is_quantized:
            own.data = value
        else:  # Setting `data` of these fails, or does nothing.
            if isinstance(own, torch.nn.Parameter):
                value = torch.nn.Parameter(value, own.requires_grad)
            torch.utils.swap_tensors(own, value)
        return True


def _write_parts(own: Any, value: Any) -> None:
    parts = [take_apart(tensor)[1] for tensor in (own, value)]
    own_form, form = ([getattr(part, "shape", part) for part in each] for each in parts)
    if own_form == form:
        for target, source in zip(*parts, strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)
