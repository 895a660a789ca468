"""Reads the text files that users write, however their editor saved them."""

import re

__all__ = ["decode_text", "remove_invisible_marks"]


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decodes UTF-8, or UTF-16 after a byte order mark."""
    import webencodings

    return str(webencodings.decode(data, "utf-8", errors)[0])


def remove_invisible_marks(text: str) -> str:
    """Removes byte order marks, zero-width spaces and DOS's end mark, which no editor shows."""
    return re.sub("[\ufeff\u200b-\u200f\u2060\x1a]", "", text)
