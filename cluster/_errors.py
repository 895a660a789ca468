"""What goes wrong before ranks can talk to each other."""

from collections.abc import Iterable

from kungfu.native import KungFuError
from kungfu.transport.errors import ConfigurationError as ConfigurationError


class RendezvousError(KungFuError):
    """The ranks did not meet.

    `.ranks` holds the ranks at fault, where known. `.lost` says that they ended, as opposed to
    being late.
    """

    def __init__(self, message: str, ranks: Iterable[int] = (), lost: bool = False) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))
        self.lost = lost


class StoreError(RendezvousError):
    """The store refused us, or failed."""


class StoreUnreachableError(StoreError):
    """The store is not up yet, or went away. Unlike other store errors, this may pass."""
