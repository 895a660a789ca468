"""Horovod's compressors, and one for bfloat16."""

from typing import Any

from keras import ops

from kungfu.horovod._compressor import Compressor as Compressor
from kungfu.tensorflow._tensors import dtype_of


def _narrowing(dtype: str) -> type[Compressor]:
    class Narrowing(Compressor):
        @staticmethod
        def compress(tensor: Any) -> tuple[Any, Any]:
            own = dtype_of(tensor)
            return (ops.cast(tensor, dtype), own) if "float" in own else (tensor, None)

        @staticmethod
        def decompress(tensor: Any, ctx: Any) -> Any:
            return tensor if ctx is None else ops.cast(tensor, ctx)

    return Narrowing


class Compression:
    none: Any = Compressor
    fp16: Any = _narrowing("float16")
    bf16: Any = _narrowing("bfloat16")
