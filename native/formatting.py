"""Formats ranks, users' text and recorded calls for the messages of every layer."""

import reprlib
from collections.abc import Iterable, Sequence
from itertools import groupby

from kungfu.native.journal_file import JournalEntry

__all__ = ["brief", "count_text", "describe_call", "describe_last_calls", "name_ranks", "printable"]

_LAST_CALLS_SHOWN = 8

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlist = _brief.maxtuple = 16
_brief.maxlevel = 2
# The `repr` of a user's value, however large, in a line or two.
brief = _brief.repr


def count_text(number: int, noun: str = "worker") -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Spells out "rank 1, rank 4", so that a search of the logs for one rank finds it."""
    ordered = sorted(ranks)
    named = ", ".join(f"rank {rank}" for rank in ordered[:16])
    return named if len(ordered) <= 16 else f"{named} and {len(ordered) - 16} more"


def printable(text: str) -> str:
    """Escapes what could start a line of a log, or command a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def describe_call(entry: JournalEntry) -> str:
    """Reads as: all_reduce "loss" float32[4]."""
    verb, _, rest = entry.label.partition(" ")
    return printable(" ".join(filter(None, [verb, entry.name and f'"{entry.name}"', rest])))


def describe_last_calls(entries: Sequence[JournalEntry], now_ns: int) -> str:
    """A line for each of the last few, oldest first. Repeats share one."""
    runs = [list(run) for _, run in groupby(entries, lambda e: (e.label, e.name, e.state))]
    lines = []
    for run in runs[-_LAST_CALLS_SHOWN:]:
        last = run[-1]
        times = f", {len(run)} times" * (len(run) > 1)
        ago, took = (now_ns - last.begun_ns) / 1e9, (last.ended_ns - last.begun_ns) / 1e9
        ending = "" if last.state == "done" else f": {last.state} after {took:.2f} s"
        lines.append(f"{ago:8.2f} s ago  {describe_call(last)}{times}{ending}")
    return "\n".join(lines)
