"""`kungfu-bench`: times collectives and training steps, alone or against MPI and Gloo."""

import signal
import sys
from collections.abc import Sequence

from kungfu.bench.errors import BenchError
from kungfu.bench.launching import HostLayout
from kungfu.bench.modes import MODES, BenchRun
from kungfu.bench.options import check_outputs, describe_command, parse_options
from kungfu.bench.reporting import print_report, save_plot, spread
from kungfu.cli import run_command

__all__ = ["main"]

# Rounds that are further apart than this say more of the machine than of the contender.
_MOST_SPREAD = 0.15


def main(argv: Sequence[str] | None = None) -> int:
    # These must unwind like Ctrl-C does, so that the jobs are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    return run_command("kungfu-bench", _run, describe_command, argv)


def _run(argv: Sequence[str]) -> int:
    try:
        options = parse_options(argv)
        run = BenchRun(options, HostLayout.of(options))
        if run.layout.is_leader:
            check_outputs(options)
        _measure(run)
    except OSError as error:
        raise BenchError(str(error)) from None
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _measure(run: BenchRun) -> None:
    try:
        with run.progress.displayed(is_wanted=run.layout.is_leader):
            MODES[run.options.mode](run)
        run.complete = True
    finally:
        # A run that is cut short keeps what it had measured.
        if run.rows:
            _publish(run)


def _publish(run: BenchRun) -> None:
    if not run.complete:
        run.notes.append("The run was cut short.")
    spreads = [spread(row.get("round_seconds", ())) or 0 for row in run.rows]
    if noisy := sum(share > _MOST_SPREAD for share in spreads):
        run.notes.append(
            f"Rounds disagree by over ±{_MOST_SPREAD:.0%} in {noisy} of {len(spreads)} rows. "
            "Keep other work off the machines, or raise --rounds."
        )
    try:
        print_report(run)
    finally:
        if run.options.json:
            run.save(run.options.json)
        if run.options.csv:
            run.save_csv(run.options.csv)
        if run.options.plot:
            save_plot(run, run.options.plot)
