"""`kungfu-bench`: times collectives and training steps, alone or against MPI and Gloo."""

import signal
import sys
from collections.abc import Sequence

from kungfu.bench._elastic import measure_elasticity
from kungfu.bench._errors import BenchError
from kungfu.bench._footprint import measure_memory, measure_startup
from kungfu.bench._options import Options, parse_options
from kungfu.bench._predict import predict_times
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report
from kungfu.bench._straggler import measure_straggler
from kungfu.bench._tables import print_report
from kungfu.bench._timing import measure_on_limited_links, measure_times
from kungfu.bench._training import measure_training
from kungfu.bench._tune import tune

__all__ = ["main"]

_MODES = {
    "time": measure_times,
    "limited_links": measure_on_limited_links,
    "elastic": measure_elasticity,
    "startup": measure_startup,
    "memory": measure_memory,
    "train": measure_training,
    "straggler": measure_straggler,
    "tune": tune,
    "predict": predict_times,
}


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
    report = Report(options.mode, options.argv)
    try:
        with Progress() as progress:
            _MODES[options.mode](options, report, progress)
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
            from kungfu.bench._plot import save_plot  # Here, because Matplotlib is optional.

            save_plot(report, options.plot)


if __name__ == "__main__":
    sys.exit(main())
