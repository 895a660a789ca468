"""Draws a report: speed against size for each collective, or the loss in training."""

from pathlib import Path
from typing import Any

from kungfu.bench.reporting._report import Report, ResultRow
from kungfu.bench.units import spell_size
from kungfu.transport.files import atomic_write

_CHARTS = (("seconds", 1e6, "time (us)"), ("bus_bytes_per_second", 1e-9, "bus bandwidth (GB/s)"))
_COSTS = (("seconds", 1, "training time (s)"), ("sent_bytes", 1e-6, "sent by each host (MB)"))
_COLOURS = 10
_LINES = ("-", "--", ":", "-.")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # Here, because Matplotlib is optional.

    collectives = list(dict.fromkeys(row["collective"] for row in report.rows))
    figure = Figure(figsize=(12, 4.2 * len(collectives)), layout="constrained")
    grid = figure.subplots(len(collectives), 2, squeeze=False)
    if report.options.mode == "convergence":
        _draw_losses(report, grid[0])
    else:
        _draw_speeds(report, collectives, grid)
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
    pair[0].legend(fontsize="small")
    pair[1].set_xscale("log")


def _draw_speeds(report: Report, collectives: list[str], grid: Any) -> None:
    kind = "predicted " if report.options.mode == "predict" else ""
    for collective, pair in zip(collectives, grid, strict=True):
        rows = [row for row in report.rows if row["collective"] == collective]
        for axes, (key, factor, label) in zip(pair, _CHARTS, strict=True):
            _draw(axes, rows, key, factor)
            axes.set_title(f"{collective} of {rows[0]['dtype']}, {report.layout.describe()}")
            axes.set_ylabel(kind + label)
        pair[0].set_yscale("log")
        pair[1].set_ylim(bottom=0)
        pair[0].legend(fontsize="small")


def _draw(axes: Any, rows: list[ResultRow], key: str, factor: float) -> None:
    for number, contender in enumerate(dict.fromkeys(row["contender"] for row in rows)):
        own = sorted((r for r in rows if r["contender"] == contender), key=lambda r: r["bytes"])
        sized = [row for row in own if not row["model"]]
        colour, line = f"C{number % _COLOURS}", _LINES[number // _COLOURS % len(_LINES)]
        sizes, values = [row["bytes"] for row in sized], [row[key] * factor for row in sized]
        axes.plot(sizes, values, line, marker="o", markersize=4, color=colour, label=contender)
        # A model is many calls, so it does not lie on the line.
        for row in own:
            if row["model"]:
                axes.plot(row["bytes"], row[key] * factor, "*", markersize=10, color=colour)
    for model in {row["model"] for row in rows} - {None}:
        axes.plot([], [], "k*", markersize=10, label=model)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda size, _: spell_size(round(size)))
    axes.set_xlabel("size")
    axes.grid(alpha=0.3)
