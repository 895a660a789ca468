"""A run's results as tables, JSON and plots, and its progress."""

from kungfu.bench.reporting._plot import save_plot
from kungfu.bench.reporting._progress import ProgressBar
from kungfu.bench.reporting._report import Report, ResultRow
from kungfu.bench.reporting._tables import print_report

__all__ = ["ProgressBar", "Report", "ResultRow", "print_report", "save_plot"]
