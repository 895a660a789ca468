"""Prints a report as tables, and last its verdict."""

import itertools
from collections.abc import Callable
from operator import itemgetter

from rich import box
from rich.console import Console
from rich.table import Table

from kungfu.bench.machine import processor
from kungfu.bench.reporting._report import Report, ResultRow, spell_call
from kungfu.bench.reporting._spread import FEWEST_ROUNDS, ratios_by_round, spread
from kungfu.bench.reporting._verdict import SizeRange, advise
from kungfu.bench.units import spell_number
from kungfu.native.formatting import count_text

# A heading, and what to show under it. None leaves the cell empty.
_Columns = dict[str, Callable[[ResultRow], str | None]]

_WORDS = "contender", "path", "call", "best", "select with", "next best", "outcome"
_SUBJECTS = {
    "startup": "a trivial job",
    "train": "a training step",
    "pipeline": "a training step",
    "straggler": "a training step",
    "convergence": "training a language model",
    "elastic": "the pause in training",
}


def print_report(report: Report) -> None:
    # Wide enough that no figure is ever cut short, whatever the terminal.
    console = Console(markup=False, highlight=False, emoji=False, width=1000)
    mode = report.options.mode
    if mode != "predict":
        for name, methods in (report.processors or {processor(): ""}).items():
            console.print(f"{name}: KungFu {methods}" if methods else name)
        console.print(", ".join(dict.fromkeys(report.libraries.values())))
    kind = "PREDICTED: " if mode == "predict" else ""
    for subject, group in itertools.groupby(report.rows, lambda row: _subject(mode, row)):
        rows, rounds = list(group), report.settings.get("rounds")
        method = f", {count_text(rounds, 'round')}" if rounds else ""
        console.print(f"\n{kind}{subject}, {report.layout.describe()}{method}", style="bold")
        console.print(_table(rows, _columns(mode, rows)))
    for note in report.notes:
        console.print(note)
    if verdict := report.verdict():
        _print_verdict(console, report, verdict)
    elif mode == "time" and not report.options.strategy:
        console.print("To find the best strategy for each size, add --strategy all.")


def _subject(mode: str, row: ResultRow) -> str:
    if mode in _SUBJECTS:
        return _SUBJECTS[mode]
    return f"{spell_call(row['collective'], row['op'])} of {row['dtype']}"


def _print_verdict(console: Console, report: Report, verdict: list[SizeRange]) -> None:
    def ratio(each: SizeRange, name: str) -> str:
        return " to ".join(dict.fromkeys(f"{value:.2f}" for value in each.ratios.get(name, ())))

    def outcome(ties: list[str]) -> str:
        more = f" and {len(ties) - 1} more" if len(ties) > 1 else ""
        return f"tie with {ties[0]}{more}" if ties else "win"

    rows = [
        {
            "call": spell_call(each.collective, each.op),
            "sizes": " to ".join(dict.fromkeys([each.cases[0], each.cases[-1]])),
            "best": each.best,
            "next best": (runner_up := next(iter(each.ratios))),
            "its time\n/ best": ratio(each, runner_up),
            "AUTO's time\n/ best": ratio(each, "AUTO"),
            "outcome": outcome(each.ties),
            "select with": f"-strategy {each.best}"
            * (report.compares_strategies and each.best != "AUTO"),
        }
        for each in verdict
    ]
    console.print("\nThe model's verdict" if report.options.predict else "\nVerdict", style="bold")
    console.print(_table(rows, {name: itemgetter(name) for name in rows[0]}))
    if report.settings.get("rounds", FEWEST_ROUNDS) < FEWEST_ROUNDS:
        console.print(f"Under {FEWEST_ROUNDS} rounds cannot tell a win from noise. Raise --rounds.")
    elif report.compares_strategies:
        console.print(advise(verdict, report.complete and report.options.tune))


def _table(rows: list[ResultRow], columns: _Columns) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = {name: cell for name, cell in columns.items() if any(map(cell, rows))}
    for heading in columns:
        table.add_column(heading, justify="left" if heading in _WORDS else "right")
    cases = [list(group) for _, group in itertools.groupby(rows, lambda row: row.get("bytes"))]
    for case in cases:
        for row in case:
            table.add_row(*(cell(row) for cell in columns.values()))
        if len(case) > 1:
            table.add_section()
    return table


def _columns(mode: str, rows: list[ResultRow]) -> _Columns:
    """All that the mode can show. `_table` leaves out those that stay empty."""
    baselines = dict.fromkeys(name for row in rows for name in row.get("ratios", ()))
    ratios = {f"time /\n{name}": _ratio(name, rows) for name in baselines}
    speeds = {
        "predicted\nus" if mode == "predict" else "median\nus": _scaled("seconds", 1e6),
        "p99\nus": _scaled("p99_seconds", 1e6),
        "algorithm\nMB/s": _scaled("algorithm_bytes_per_second", 1e-6),
        "bus\nMB/s": _scaled("bus_bytes_per_second", 1e-6),
        "messages\na second": _scaled("messages_per_second", 1),
        **ratios,
        "memory's\nlimit, us": _scaled("limit_seconds", 1e6),
        "round\ntrips": _scaled("round_trips", 1),
        "bus, % of\nplain TCP": _scaled("share_of_plain_tcp", 100),
        "predicted\ntime, us": _scaled("predicted_seconds", 1e6),
    }
    step = {"step\nms": _scaled("seconds", 1e3), "p99\nms": _scaled("p99_seconds", 1e3)}
    by_mode: dict[str, _Columns] = {
        "startup": {
            "median\ns": _scaled("seconds", 1),
            "slowest\ns": lambda row: spell_number(max(row["round_seconds"])),
            "most sockets\nof a rank": lambda row: str(max(row["sockets"])),
            **ratios,
        },
        "train": {
            **step,
            "added\nms": _scaled("added_seconds", 1e3),
            "added /\nGloo's": _scaled("added_over_gloo", 1),
        },
        "pipeline": step | ratios,
        "straggler": {
            "steps/s,\nno straggler": _scaled("steps_per_second", 1),
            "steps/s,\nbeside one": _scaled("steps_per_second_beside_straggler", 1),
            "kept\n%": _scaled("kept", 100),
            "straggler's\nsteps/s": _scaled("stragglers_steps_per_second", 1),
            "exchanges\nper step": _scaled("exchanges_per_step", 1),
        },
        "convergence": {
            "held-out\nloss": lambda row: f"{row['loss']:.3f}",
            "over the\nfirst": lambda row: f"{row['excess_loss']:+.1%}",
            "to the\ntarget, s": lambda row: _scaled("seconds_to_target", 1)(row) or "never",
            "all\nsteps, s": _scaled("seconds", 1),
            "MB sent\nby a host": _scaled("sent_bytes", 1e-6),
            "times\nfewer": _scaled("times_fewer_bytes", 1),
        },
        "elastic": {
            "median\nms": _scaled("seconds", 1e3),
            "slowest\nms": _scaled("slowest_seconds", 1e3),
            "collectives": _scaled("collectives", 1),
        },
        "weights": {
            "values\nchanged": lambda row: f"{row['changed']:.0%}",
            "median\nms": _scaled("seconds", 1e3),
            **ratios,
            "sent, %\nof size": _scaled("sent_share", 100),
            "publish\nms": _scaled("publish_seconds", 1e3),
            "copy\nms": _scaled("copy_seconds", 1e3),
            "publish /\ncopy": _scaled("publish_over_copy", 1),
        },
        "memory": {
            "extra peak MiB,\ncalling": _scaled("calling_bytes", 2**-20),
            "extra peak MiB,\njoining and calling": _scaled("joining_and_calling_bytes", 2**-20),
        },
    }
    return {
        "size": lambda row: None if row.get("collective") == "training" else row.get("case"),
        "contender": lambda row: row["contender"],
        "path": lambda row: row.get("path"),
        **by_mode.get(mode, speeds),
    }


def _scaled(key: str, factor: float) -> Callable[[ResultRow], str | None]:
    return lambda row: _figure(row[key] * factor, row.get(f"round_{key}")) if key in row else None


def _ratio(baseline: str, rows: list[ResultRow]) -> Callable[[ResultRow], str | None]:
    def place(row: ResultRow) -> tuple[object, object]:
        return row.get("bytes"), row.get("changed")

    rounds = {place(row): row["round_seconds"] for row in rows if row["contender"] == baseline}

    def cell(row: ResultRow) -> str | None:
        if baseline not in row["ratios"]:
            return None
        by_round = ratios_by_round(row["round_seconds"], rounds[place(row)])
        return _figure(row["ratios"][baseline], by_round)

    return cell


def _figure(value: float, by_round: list[float] | None) -> str:
    share = spread(by_round or ())
    return spell_number(value) + ("" if share is None else f" ±{share:3.0%}")
