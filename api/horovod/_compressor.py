"""The base of Horovod's compressors, for every framework."""

from typing import Any


class Compressor:
    """The compressor that changes nothing. A subclass overrides both methods."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to reduce, and whatever `decompress` needs to know."""
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor
