"""`kungfu-bench`: times collectives and training steps, alone or against MPI and Gloo."""

import signal
import sys
from collections.abc import Sequence

from kungfu.bench.errors import BenchError
from kungfu.bench.launching import HostLayout
from kungfu.bench.modes import MODES, BenchRun
from kungfu.bench.options import Options, parse_options
from kungfu.bench.reporting import ProgressBar, Report, print_report, save_plot

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    # These must unwind like Ctrl-C does, so that the jobs are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        _run(parse_options(sys.argv[1:] if argv is None else argv))
    except (BenchError, OSError) as error:
        print(f"kungfu-bench: {error}", file=sys.stderr)
        return error.status if isinstance(error, BenchError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(options: Options) -> None:
    report = Report(options.mode, options.argv, HostLayout.of(options))
    try:
        with ProgressBar() as progress:
            MODES[options.mode](BenchRun(options, report, progress))
        report.complete = True
    finally:
        # A run that is cut short keeps what it had measured.
        if report.rows:
            _publish(report, options)


def _publish(report: Report, options: Options) -> None:
    if not report.complete:
        report.notes.append("The run was cut short.")
    try:
        print_report(report)
    finally:
        if options.json:
            report.save(options.json)
        if options.plot:
            save_plot(report, options.plot)
