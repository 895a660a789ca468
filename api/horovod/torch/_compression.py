"""Horovod's compressors, and one for bfloat16."""

from typing import Any

import torch

from kungfu.horovod._compressor import Compressor as Compressor


class _Float16(Compressor):
    dtype = torch.float16

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        return tensor.to(cls.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor.to(ctx)


class _BFloat16(_Float16):
    dtype = torch.bfloat16


class Compression:
    none: Any = Compressor
    fp16: Any = _Float16
    bf16: Any = _BFloat16


def for_optimizer(compression: Any) -> Any:
    """Gives a built-in compressor as a dtype, which buckets apply with no extra copy."""
    if compression is Compressor:
        return None
    return compression.dtype if compression in (_Float16, _BFloat16) else compression
