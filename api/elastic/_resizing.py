"""Asking for a size, and changing the membership with no `State`, as KungFu's scripts do."""

import operator
from collections.abc import Callable

from kungfu._core import join_world, last_world
from kungfu._core.membership import ElasticWorker, current_worker, vote_on_change
from kungfu.cluster.membership import JobRecord, PhaseChanged, RefusedError, Resize, WorkerStatus
from kungfu.native import KungFuError

_has_proposed = False


def propose_size(size: int) -> None:
    """Asks for `size` workers, and returns at once. Any one rank may call it.

    The change comes at the first commit at which the new workers are ready. A size that the job
    cannot have raises `ValueError`, and changes nothing.
    """
    global _has_proposed
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"a size is a whole number of workers, not {size!r}")
    size = operator.index(size)
    if (worker := current_worker()) is None:
        if size != (fixed := last_world().size()):
            raise RefusedError(
                f"Cannot have {size} workers: the job has a fixed size of {fixed}. "
                "Start it with kungfu-run -min-np and -max-np, or -w."
            )
    elif worker.detached is None:
        worker.member.apply(Resize(size))
        _has_proposed = True


def change_if_due(
    progress: int | None, propose: Callable[[], None] = lambda: None
) -> tuple[bool, bool]:
    """Makes any planned change. Returns whether the members changed, and whether this one left.

    `progress` is for reload mode. `propose` comes first, and may make collective calls: a loss in
    them is survived too.
    """
    if (worker := current_worker()) is None:
        propose()
        return False, False
    if worker.detached is not None:
        return False, True
    _check_mode(worker, progress)
    if not worker.member.record.is_stateless:
        worker.member.apply(PhaseChanged(0, is_stateless=True))
    if world := join_world():
        try:
            if not worker.has_state:
                worker.note_synced()
            propose()
            _await_proposal(worker)
            if not vote_on_change(world, worker.sees_planned_change())[0]:
                worker.note_synced()
                return False, False
            worker.end_version(progress or 0)
        except KungFuError as error:
            if not worker.recover_from(error):
                raise
    if not worker.join_newest_version():
        return True, True
    # Now, since there may be no later call to say that the job has got over a loss.
    worker.note_synced()
    return True, False


def _check_mode(worker: ElasticWorker, progress: int | None) -> None:
    if worker.is_in_run:
        raise KungFuError("Under @kf.elastic.run, the membership changes in state.commit().")
    if worker.member.record.policy.reload and progress is None:
        raise KungFuError("With -elastic-mode reload, call change_cluster(progress), not resize().")
    if not worker.member.record.policy.reload and progress is not None:
        raise KungFuError("change_cluster needs -elastic-mode reload. Otherwise call resize().")


def _await_proposal(worker: ElasticWorker) -> None:
    """Waits for proposed workers, since a schedule counts on its size from the next step on."""
    global _has_proposed
    if not _has_proposed:
        return
    _has_proposed, record = False, worker.member.record
    while record.version == worker.session.number and _is_preparing(record):
        record = worker.member.wait()
    worker.member.refresh()


def _is_preparing(record: JobRecord) -> bool:
    statuses = {joiner.status for joiner in record.joiners}
    # A slot that a member holds is freed only by the change.
    is_blocked = any(member.is_leaving for member in record.live_members)
    return WorkerStatus.STARTING in statuses or (WorkerStatus.QUEUED in statuses and not is_blocked)
