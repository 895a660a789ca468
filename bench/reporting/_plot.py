"""Draws a report: speed against size for each collective, or the loss in training."""

import math
from pathlib import Path
from typing import Any

from kungfu.bench.reporting._report import Report, ResultRow, spell_call
from kungfu.bench.reporting._spread import interval
from kungfu.transport.files import atomic_write

_CHARTS = (("seconds", 1e6, "time (us)"), ("bus_bytes_per_second", 1e-9, "bus bandwidth (GB/s)"))
_COSTS = (("seconds", 1, "training time (s)"), ("sent_bytes", 1e-6, "sent by each host (MB)"))
_MARKERS = "osv^D<>PXph"
_MOST_LABELS = 32
_LINES = ("-", "--", ":", "-.")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # Here, because Matplotlib is optional.

    calls = list(dict.fromkeys((row["collective"], row["op"]) for row in report.rows))
    figure = Figure(figsize=(14, 4.8 * len(calls)), layout="constrained")
    grid = figure.subplots(len(calls), 2, squeeze=False)
    if report.options.mode == "convergence":
        _draw_losses(report, grid[0])
    else:
        _draw_speeds(report, calls, grid)
    lines, labels = grid[0][0].get_legend_handles_labels()
    by_label = dict(reversed([*zip(labels, lines, strict=True)]))
    labels = list(dict.fromkeys(labels))
    figure.legend(
        [by_label[each] for each in labels], labels, loc="outside right upper", fontsize="small"
    )
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=120)


def _draw_losses(report: Report, pair: Any) -> None:
    for axes, (key, factor, label) in zip(pair, _COSTS, strict=True):
        for row in report.rows:
            costs, losses = ([point[name] for point in row["curve"]] for name in (key, "loss"))
            axes.plot([cost * factor for cost in costs], losses, ".-", label=row["contender"])
        axes.axhline(row["target_loss"], color="k", linestyle=":", label="target")
        axes.set(xlabel=label, ylabel="held-out loss (nats for each character)")
        axes.set_title(
            f"{report.layout.describe()}, {report.options.limited_links * 8e-6:g} Mbit/s"
        )
        axes.grid(alpha=0.3)
    pair[1].set_xscale("log")


def _draw_speeds(report: Report, calls: list[tuple[str, str]], grid: Any) -> None:
    kind = "predicted " if report.options.mode == "predict" else ""
    for (collective, op), pair in zip(calls, grid, strict=True):
        rows = [row for row in report.rows if (row["collective"], row["op"]) == (collective, op)]
        call = spell_call(collective, op)
        for axes, (key, factor, label) in zip(pair, _CHARTS, strict=True):
            _draw(axes, rows, key, factor)
            axes.set_title(f"{call} of {rows[0]['dtype']}, {report.layout.describe()}")
            axes.set_ylabel(kind + label)
        pair[0].set_yscale("log")
        pair[1].set_ylim(bottom=0)


def _draw(axes: Any, rows: list[ResultRow], key: str, factor: float) -> None:
    contenders = list(dict.fromkeys(row["contender"] for row in rows))
    for number, contender in enumerate(contenders):
        own = sorted((r for r in rows if r["contender"] == contender), key=lambda r: r["bytes"])
        style: dict[str, Any] = {
            "color": f"C{number % 10}",
            "marker": _MARKERS[number % len(_MARKERS)],
        }
        style |= {"markersize": 4, "linewidth": 1.2, "elinewidth": 0.8, "capsize": 2}
        # Side by side, so that the bars do not hide each other.
        shift = 2 ** ((number - len(contenders) / 2 + 0.5) * 0.3 / max(len(contenders), 4))
        # A model is many calls, so it does not lie on the line.
        for model in dict.fromkeys(row["model"] for row in own):
            points = [_point(row, key, factor, shift) for row in own if row["model"] == model]
            sizes, values, *errors = zip(*points, strict=True)
            line = "none" if model else _LINES[number // 10 % len(_LINES)]
            axes.errorbar(sizes, values, errors, linestyle=line, label=contender, **style)
    axes.set_xscale("log", base=2)
    ticks = sorted({row["bytes"]: row["case"] for row in rows}.items())
    sizes, labels = zip(*ticks, strict=True)
    step = math.ceil(len(ticks) / _MOST_LABELS)
    shown = [label if number % step == 0 else "" for number, label in enumerate(labels)]
    axes.set_xticks(sizes, shown, rotation=90 if len(ticks) > 8 else 0, fontsize="small")
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.set_xlabel("size")
    axes.grid(alpha=0.3)


def _point(row: ResultRow, key: str, factor: float, shift: float) -> tuple[float, ...]:
    """Its place, and how far its error bar reaches down and up."""
    value, seconds = row[key] * factor, row["seconds"]
    ends = interval(row.get("round_seconds") or [seconds])
    low, high = sorted(
        value * (end / seconds if key == "seconds" else seconds / end) for end in ends
    )
    return row["bytes"] * shift, value, max(0, value - low), max(0, high - value)
