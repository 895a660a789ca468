"""A run's results as tables, JSON and plots, and its progress."""

from kungfu.bench.reporting._plot import save_plot as save_plot
from kungfu.bench.reporting._progress import ProgressBar as ProgressBar
from kungfu.bench.reporting._report import PLAIN_TCP as PLAIN_TCP
from kungfu.bench.reporting._report import Report as Report
from kungfu.bench.reporting._report import ResultRow as ResultRow
from kungfu.bench.reporting._spread import interval as interval
from kungfu.bench.reporting._spread import spread as spread
from kungfu.bench.reporting._tables import print_report as print_report
from kungfu.bench.reporting._verdict import find_verdict as find_verdict
from kungfu.bench.reporting._verdict import strategies_by_size as strategies_by_size
