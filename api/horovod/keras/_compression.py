"""Horovod's compressors, and one for bfloat16."""

from typing import Any

from keras import ops

from kungfu.tensorflow._host import dtype_of


class Compressor:
    """Changes nothing. A subclass overrides both methods."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to reduce, and whatever `decompress` needs to know."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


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
