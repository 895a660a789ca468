"""Reads and spells sizes, counts, link speeds and times."""

import re
from fractions import Fraction

__all__ = ["parse_rate", "parse_sizes"]

_LARGEST_SIZE = 1 << 40
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?"


def parse_size(text: str) -> int:
    """Bytes in `4`, `64K` or `1.5MiB`. Every prefix is a power of 1,024."""
    match = re.fullmatch(_NUMBER + "(?:([kmg])i?)?b?", text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size. Write it like 4, 64KiB or 16M")
    size = Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " ")
    if size.denominator != 1 or not 1 <= size <= _LARGEST_SIZE:
        raise ValueError(f"{text!r} is not a whole number of bytes from 1 B to 1 TiB")
    return int(size)


def parse_sizes(text: str, factor: float = 2) -> list[int]:
    """Reads a list in which `1K..1M` stands for the sizes in between, `factor` apart."""
    sizes = []
    for entry in text.split(","):
        first, dots, last = entry.partition("..")
        size, limit = float(parse_size(first)), parse_size(last if dots else first)
        if size > limit:
            raise ValueError(f"{entry!r} runs backwards. Write the smaller size first")
        while round(size) <= limit:
            sizes.append(round(size))
            size *= factor
    return list(dict.fromkeys(sizes))


def parse_factor(text: str) -> float:
    if not re.fullmatch(_NUMBER, text) or float(text) < 1.1:
        raise ValueError(f"{text!r} is not a number from 1.1 up")
    return float(text)


def parse_parameters(text: str) -> int:
    """The count in `500K` or `25M`. Every prefix is a power of 1,000."""
    match = re.fullmatch(_NUMBER + "([kmg]?)", text.strip().lower())
    count = int(Fraction(match[1]) * 1000 ** " kmg".index(match[2] or " ")) if match else 0
    if not 10**5 <= count <= 10**11:
        raise ValueError(f"{text!r} is not a count from 100K to 100G. Write it like 500K or 25M")
    return count


def parse_rate(text: str) -> float:
    """Bytes per second in `1gbit` or `10GB/s`. Every prefix is a power of 1,000."""
    match = re.fullmatch(_NUMBER + "([kKmMgGtT]?)(bit|bit/s|B/s)", text.strip())
    if match is None or not float(match[1]):
        raise ValueError(f"{text!r} is not a speed. Write it like 100mbit, 1gbit or 10GB/s")
    rate: float = float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " ")
    return rate if match[3] == "B/s" else rate / 8


def spell_size(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.4g} {unit}"
    return f"{size} B"


def spell_number(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    decimals = sum(abs(value) < limit for limit in (100, 10, 1, 0.1, 0.01, 0.001)) if value else 0
    return f"{value:,.{decimals}f}"
