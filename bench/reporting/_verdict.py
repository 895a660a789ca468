"""Decides which contender is best for each range of sizes, and how to select it."""

import itertools
import math
import shlex
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from kungfu.bench.reporting._spread import FEWEST_ROUNDS, interval, ratios_by_round

# Each contender's row at one size.
_Rows = dict[str, dict[str, Any]]

# A smaller difference can come from where a job's memory happens to lie.
_LEAST_LEAD = 1.03
# And the model leaves out more than this.
_LEAST_PREDICTED_LEAD = 1.1
# Such a lead in four rounds of five is no tie, even if the fifth was disturbed.
_CLEAR_LEAD = 1.25


class SizeRange(NamedTuple):
    """Neighbouring sizes with the same best contender."""

    collective: str
    op: str
    cases: list[str]
    bytes: list[int]  # of each of them, or none for a model
    best: str
    ties: list[str]  # at some of these sizes
    unbeaten: list[str]  # at all of them
    # For each other contender, closest first, the least and the most of its time over the best's.
    ratios: dict[str, tuple[float, float]]


def find_verdict(rows: list[dict[str, Any]], *, among_strategies: bool) -> list[SizeRange]:
    """Among strategies, only the first form of each counts, since the others are no choice."""
    tables: dict[tuple[str, str, str | None], dict[int, _Rows]] = {}
    for row in rows:
        if name := row.get("strategy") if among_strategies else row["contender"]:
            table = tables.setdefault((row["collective"], row["op"], row["model"]), {})
            table.setdefault(row["bytes"], {}).setdefault(name, row)
    return [
        size_range
        for table in tables.values()
        for size_range in _ranges(
            [table[size] for size in sorted(table) if len(table[size]) > 1], among_strategies
        )
    ]


def _ranges(sizes: list[_Rows], among_strategies: bool) -> Iterator[SizeRange]:
    judged, best = [], ""
    for rows in sizes:
        by_time = sorted(rows, key=lambda name: rows[name]["seconds"])
        unbeaten = [name for name in by_time if not _is_slower(rows[name], rows[by_time[0]])]
        # A tie is no reason to leave the default, or to change between sizes.
        preferred = ("AUTO", best) if among_strategies else ()
        best = next(name for name in (*preferred, by_time[0]) if name in unbeaten)
        judged.append((best, unbeaten, rows))
    for (best, _), group in itertools.groupby(judged, lambda each: (each[0], len(each[1]) > 1)):
        _, unbeaten_by_size, tables = zip(*group, strict=True)
        own = [rows[best] for rows in tables]
        ratios = {
            name: [rows[name]["seconds"] / rows[best]["seconds"] for rows in tables]
            for name in tables[0]
            if name != best
        }
        ratios = dict(sorted(ratios.items(), key=lambda item: math.prod(item[1])))
        yield SizeRange(
            own[0]["collective"],
            own[0]["op"],
            [row["case"] for row in own],
            [row["bytes"] for row in own if not row["model"]],
            best,
            [name for name in ratios if any(name in each for each in unbeaten_by_size)],
            [name for name in tables[0] if all(name in each for each in unbeaten_by_size)],
            {name: (min(values), max(values)) for name, values in ratios.items()},
        )


def _is_slower(row: dict[str, Any], other: dict[str, Any]) -> bool:
    if row.get("predicted"):
        return bool(row["seconds"] > _LEAST_PREDICTED_LEAD * other["seconds"])
    if row["seconds"] < _LEAST_LEAD * other["seconds"]:
        return False
    ratios = sorted(ratios_by_round(row["round_seconds"], other["round_seconds"]))
    is_clear = interval(ratios)[0] > 1 or ratios[len(ratios) // 5] > _CLEAR_LEAD
    return is_clear and len(ratios) >= FEWEST_ROUNDS


def advise(verdict: list[SizeRange], tuning_file: object) -> str:
    """How to get the best strategy at every size."""
    everywhere = [name for name in verdict[0].unbeaten if all(name in r.unbeaten for r in verdict)]
    if "AUTO" in everywhere:
        return "Nothing beats AUTO at any of these sizes, so keep the default."
    if everywhere:
        name = next((each.best for each in verdict if each.best in everywhere), everywhere[0])
        return f"Nothing beats {name} at any of these sizes: kungfu-run -strategy {name}"
    if tuning_file:
        return f"This gives each size its best: kungfu-run -tuning {shlex.quote(str(tuning_file))}"
    return (
        "No one strategy is the best at all of these sizes. For a file that gives each its own, "
        "measure with --tune FILE, and load it with kungfu-run -tuning FILE."
    )


def strategies_by_size(verdict: list[SizeRange]) -> tuple[tuple[str, int, int, str], ...]:
    """For a tuning. A range ends halfway to the next measured size, or within a factor of two."""
    entries: list[tuple[str, int, int, str]] = []
    for collective in dict.fromkeys(each.collective for each in verdict):
        own = [each for each in verdict if each.collective == collective]
        best = {size: each.best for each in own if each.op == own[0].op for size in each.bytes}
        if not (sizes := list(best)):
            continue
        middles = (math.isqrt(a * b) for a, b in itertools.pairwise(sizes))
        bounds = itertools.pairwise([sizes[0] // 2, *middles, 2 * sizes[-1]])
        spans_by_size = zip(best.values(), bounds, strict=True)
        for name, group in itertools.groupby(spans_by_size, itemgetter(0)):
            spans = [span for _, span in group]
            if name != "AUTO":
                entries.append((collective, spans[0][0] + 1, spans[-1][1], name))
    return tuple(entries)
