"""Why a group has stopped, and whom to blame. Free of I/O."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kungfu.collective._errors import CollectiveTimeoutError, PeerLostError
from kungfu.native import KungFuError
from kungfu.native.formatting import name_ranks

# Ranks lost this soon after the first went with it. Later ones may have failed because of it.
_SAME_EVENT_SECONDS = 0.2
_REBUILD = "The group can make no more calls until it is rebuilt."

CauseKind = Literal["left", "lost", "timed out", "failed"]


class Cause(NamedTuple):
    """A reason to stop the group: a rank has left or failed. The first `finished` calls can end."""

    kind: CauseKind
    rank: int
    finished: int = 0
    text: str = ""
    missing: Sequence[int] = ()
    # It left after one of its own calls had failed, so it is a victim.
    is_victim: bool = False


class LastCalls(NamedTuple):
    """Which collectives a rank has made. One that is leaving sends it, to expose deadlocks."""

    finished: int
    unnamed: int
    open_names: Sequence[int]  # as keys


def explain_stop(
    label: str, own_rank: int, finished: int, history: Sequence[tuple[float, Cause]]
) -> KungFuError:
    """The error for a call that was stopped. `history` is each cause with the time it was heard."""
    relevant = [entry for entry in history if entry[1].finished <= finished] or history
    relevant = [entry for entry in relevant if not entry[1].is_victim] or relevant
    if not relevant:
        return KungFuError(f"{label} cannot complete: the group is closed.")
    since, first = relevant[0]
    if first.kind == "timed out":
        told = "" if first.rank == own_rank else f"{label} cannot complete: on rank {first.rank}, "
        return CollectiveTimeoutError(f"{told}{first.text}\n{_REBUILD}", first.missing)
    if first.kind == "failed":
        message = f"{label} cannot complete: rank {first.rank} {first.text}\n{_REBUILD}"
        return (
            KungFuError(message) if first.rank == own_rank else PeerLostError(message, [first.rank])
        )
    if first.kind == "left" and first.rank == own_rank:
        return KungFuError(f"{label} cannot complete: the group is closed.")
    ranks = {
        cause.rank
        for heard, cause in relevant
        if cause.kind == first.kind and cause.rank != own_rank
        if cause.kind == "left" or heard - since <= _SAME_EVENT_SECONDS
    }
    if first.kind == "left":
        return PeerLostError(
            f"{label} cannot complete: {name_ranks(ranks)} left without making it.\n"
            "Every rank must make the same calls. If it ended in an error, its output says why.",
            ranks,
        )
    others = f" So was {name_ranks(ranks - {first.rank})}." if len(ranks) > 1 else ""
    return PeerLostError(
        f"{label} cannot complete: rank {first.rank} was lost: {first.text}.{others}\n{_REBUILD}",
        ranks,
    )
