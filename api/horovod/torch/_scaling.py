"""Horovod's pre- and postscale factors, and its averages of integers."""

from collections.abc import Sequence
from typing import Any

import torch

from kungfu.torch._collectives import check_tensor


def _is_integer(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def scaled(tensor: Any, factor: float) -> Any:
    """The tensor times `factor`, with integers cut towards zero. A factor of 1 copies nothing."""
    check_tensor(tensor)
    tensor = tensor.detach()
    if factor == 1:
        return tensor
    return (tensor.double() * factor).to(tensor.dtype) if _is_integer(tensor) else tensor * factor


def for_sending(tensors: Sequence[Any], op: str, factor: float) -> tuple[list[Any], str]:
    """The inputs and op to send. An average with integers goes as a sum, in wider types."""
    inputs = [scaled(tensor, factor) for tensor in tensors]
    if op != "avg" or not any(map(_is_integer, inputs)):
        return inputs, op
    wide = [
        torch.int64 if _is_integer(x) else torch.promote_types(x.dtype, torch.float32)
        for x in inputs
    ]
    return [x.to(dtype) for x, dtype in zip(inputs, wide, strict=True)], "sum"


def finished(result: Any, dtype: Any, divisor: int, factor: float) -> Any:
    """Scales a result, and divides it if it is an average that was sent as a sum."""
    if divisor == 1:
        return scaled(result, factor).to(dtype)
    rounding = "trunc" if _is_integer(result) else None
    return scaled(result, factor).div(divisor, rounding_mode=rounding).to(dtype)
