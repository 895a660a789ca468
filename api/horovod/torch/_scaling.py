"""Horovod's pre- and postscale factors, and its averages of integers."""

from collections.abc import Sequence
from typing import Any

import torch

from kungfu.torch._collectives import check_tensor


def _is_whole(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def scaled(tensor: Any, factor: float) -> Any:
    """Integers are cut towards zero. With a factor of 1, the memory is shared."""
    check_tensor(tensor)
    tensor = tensor.detach()
    if factor == 1:
        return tensor
    return (tensor.double() * factor).to(tensor.dtype) if _is_whole(tensor) else tensor * factor


def for_sending(tensors: Sequence[Any], op: str, factor: float) -> tuple[list[Any], str]:
    """An average that includes integers is sent as a sum, in types that it cannot overflow."""
    inputs = [scaled(tensor, factor) for tensor in tensors]
    if op != "avg" or not any(map(_is_whole, inputs)):
        return inputs, op
    wide = [
        torch.int64 if _is_whole(x) else torch.promote_types(x.dtype, torch.float32) for x in inputs
    ]
    return [x.to(dtype) for x, dtype in zip(inputs, wide, strict=True)], "sum"


def finished(result: Any, dtype: Any, divisor: int, factor: float) -> Any:
    """`divisor` is what is left of an average that was sent as a sum."""
    if divisor == 1:
        return scaled(result, factor).to(dtype)
    rounding = "trunc" if _is_whole(result) else None
    return scaled(result, factor).div(divisor, rounding_mode=rounding).to(dtype)
