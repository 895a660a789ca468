"""What a collective or peer-to-peer call raises when the fault is not in its own arguments."""

from collections.abc import Iterable, Mapping

from kungfu.native import KungFuError


class _RanksError(KungFuError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))


class PeerLostError(_RanksError):
    """The ranks in `.ranks` died, became unreachable, or left without making the call."""


class CollectiveTimeoutError(_RanksError):
    """The call's deadline passed. `.ranks` holds the ranks known not to have made it."""


class MismatchError(KungFuError):
    """Ranks passed arguments that do not fit together. The group stays usable.

    If a collective did not match, `.calls` maps two ranks that differ to the calls that they made.
    """

    def __init__(self, message: str, calls: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.calls = dict(calls or {})
