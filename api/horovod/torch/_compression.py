"""Horovod's compressors, and one for bfloat16."""

from typing import Any

import torch

from kungfu.horovod._compressor import Compressor as Compressor


class _Narrowing(Compressor):
    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.to(ctx)


class _Float16(_Narrowing):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor.to(torch.float16) if tensor.is_floating_point() else tensor, tensor.dtype


class _BFloat16(_Narrowing):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor, tensor.dtype


class Compression:
    none: Any = Compressor
    fp16: Any = _Float16
    bf16: Any = _BFloat16


def for_optimizer(compression: Any) -> Any:
    """The optimizer applies the built-in kinds as it fills its buckets, which saves a copy."""
    for built_in, name in ((Compressor, None), (_Float16, "fp16"), (_BFloat16, "bf16")):
        if compression is built_in:
            return name
    return compression
