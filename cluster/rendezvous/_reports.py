"""What launchers and ranks tell each other about ranks that ended."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from kungfu.cluster.hosts._process import ProcessIdentity, is_running, this_process
from kungfu.cluster.rendezvous._records import ProcessRecord
from kungfu.cluster.stores._store import Store

# One key for all ranks, so that a waiting rank has few keys to watch.
EXITS = "exits"
_SIZE = "lost/size"


@dataclass(frozen=True)
class _LossReport(ProcessRecord):
    ranks: list[int]


def loss_key(rank: int) -> str:
    return f"lost/{rank}"


def report_loss(store: Store, rank: int, size: int, lost: Iterable[int]) -> None:
    store.set(loss_key(rank), _LossReport(this_process(), sorted(map(int, lost))).encode())
    store.set(_SIZE, str(size).encode())


def lost_reports(store: Store) -> dict[int, tuple[int, ...]]:
    """For each rank that said so, the ranks whose loss made it fail. For the launcher."""
    size = store.get(_SIZE) or b""
    keys = [loss_key(rank) for rank in range(int(size) if size.isdigit() else 0)]
    launcher = this_process()

    def is_from_earlier_job(reporter: ProcessIdentity) -> bool:
        same_clock = reporter.pid_space == launcher.pid_space
        return store.persistent and same_clock and reporter.start_tick < launcher.start_tick

    return {
        rank: tuple(report.ranks)
        for rank, report in enumerate(map(_LossReport.decode, store.get_many(keys)))
        if report and not is_from_earlier_job(report.process)
    }


def forget_reports(store: Store, ranks: Iterable[int], *, exits: bool) -> None:
    """Removes the losses that earlier processes of `ranks` reported, and with `exits` all exits."""
    keys = [*map(loss_key, ranks), *[EXITS] * exits]
    for key, report in zip(keys, store.get_many(keys), strict=True):
        if report is not None:
            store.delete(key)


def mark_exited(store: Store, *ranks: int) -> None:
    """Says that the processes of `ranks` ended, so that no rank goes on waiting for them."""
    launcher = this_process()
    while True:
        before = store.get(EXITS)
        exits = _decode_exits(before) | dict.fromkeys(ranks, launcher)
        by_launcher: dict[ProcessIdentity, list[int]] = {}
        for exited, marker in exits.items():
            by_launcher.setdefault(marker, []).append(exited)
        if store.compare_and_set(EXITS, before, json.dumps([*by_launcher.items()]).encode()):
            return


def exited_ranks(marks: bytes | None, suspect: bytes | None, observer: ProcessIdentity) -> set[int]:
    """The ranks marked in `marks`.

    Those that are also in `suspect` may be a dead job's. They count only if we can see that the
    launcher that made them still runs.
    """
    old = _decode_exits(suspect)
    return {
        rank
        for rank, launcher in _decode_exits(marks).items()
        if old.get(rank) != launcher or is_running(launcher, observer)
    }


def _decode_exits(raw: bytes | None) -> dict[int, ProcessIdentity]:
    try:
        entries = json.loads(raw or b"[]")
        return {
            int(rank): ProcessIdentity(*launcher) for launcher, ranks in entries for rank in ranks
        }
    except (ValueError, TypeError, OverflowError, RecursionError):
        return {}
