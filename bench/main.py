"""`kungfu-bench`: times collectives and training steps, alone or against MPI and Gloo."""

import signal
import sys
from collections.abc import Sequence

from kungfu.bench.errors import BenchError
from kungfu.bench.launching import HostLayout
from kungfu.bench.modes import MODES, BenchRun
from kungfu.bench.options import Options, parse_options
from kungfu.bench.reporting import print_report, save_plot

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
    run = BenchRun(options, HostLayout.of(options))
    try:
        with run.progress.displayed():
            MODES[options.mode](run)
        run.complete = True
    finally:
        # A run that is cut short keeps what it had measured.
        if run.rows:
            _publish(run)


def _publish(run: BenchRun) -> None:
    if not run.complete:
        run.notes.append("The run was cut short.")
    try:
        print_report(run)
    finally:
        if run.options.json:
            run.save(run.options.json)
        if run.options.plot:
            save_plot(run, run.options.plot)
