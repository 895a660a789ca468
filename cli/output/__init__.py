"""What the launcher shows and writes: lines, log files, the timeline and the ranks' status."""

from kungfu.cli.output._console import Console, WorkerStream
from kungfu.cli.output._lines import LineBuffer, LinePrefixer
from kungfu.cli.output._rank_status import RankStatus
from kungfu.cli.output._timeline import Timeline

__all__ = ["Console", "LineBuffer", "LinePrefixer", "RankStatus", "Timeline", "WorkerStream"]
