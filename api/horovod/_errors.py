"""Horovod's exception types."""

from kungfu import KungFuError

# The same class, so that `except` catches every failed collective and keeps its details.
HorovodInternalError = KungFuError


class HostsUpdatedInterrupt(RuntimeError):
    """For scripts that name it. A planned change raises another, which they cannot catch."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync
