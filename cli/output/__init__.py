"""What the launcher shows and writes: lines, log files and the ranks' status."""

from kungfu.cli.output._console import Console as Console
from kungfu.cli.output._console import WorkerStream as WorkerStream
from kungfu.cli.output._lines import LineBuffer as LineBuffer
from kungfu.cli.output._lines import LinePrefixer as LinePrefixer
from kungfu.cli.output._rank_status import RankStatus as RankStatus
