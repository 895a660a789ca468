"""A run's results as tables, JSON and plots, and its progress."""

from kungfu.bench.reporting._plot import save_plot as save_plot
from kungfu.bench.reporting._progress import ProgressBar as ProgressBar
from kungfu.bench.reporting._report import Report as Report
from kungfu.bench.reporting._report import ResultRow as ResultRow
from kungfu.bench.reporting._tables import print_report as print_report
