"""`kf.elastic.run`: calls the training function once for each version of the job."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from kungfu._core import Group, join_world
from kungfu._core.membership import ElasticWorker, current_worker, detached, vote_on_change
from kungfu.collective import MismatchError, PeerLostError
from kungfu.collective.engine import finish_gpu_calls
from kungfu.elastic._checkpoints._checkpointer import PendingWrite
from kungfu.elastic._shards._bound import label_of
from kungfu.elastic._state import State
from kungfu.native import KungFuError, may_have_gpu

P = ParamSpec("P")
S = TypeVar("S", bound=State)
T = TypeVar("T")


class _MembershipChange(BaseException):
    """Unwinds the training function. A script's `except Exception` must not stop it."""

    def __init__(self, may_leave: list[int] | None) -> None:
        self.may_leave = may_leave


def run(function: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T | None]:
    """Decorates `function(state, ...)`, so that it goes on when workers come and go.

    Each new membership calls it again from the top, with the state of the last commit on every
    rank. On a worker that was removed, the call returns None.
    """
    if not callable(function):
        raise TypeError(f"kf.elastic.run decorates a function, not {function!r}")

    @wraps(function)
    def elastic(state: S, /, *args: P.args, **options: P.kwargs) -> T | None:
        if not isinstance(state, State):
            raise TypeError(
                "The first argument of a function with @kf.elastic.run is a kf.elastic.State, "
                f"not {type(state).__name__}."
            )
        train = partial(function, state, *args, **options)
        if state._has_synced:
            if not detached():
                state._bound.check_before_function(vars(state))
            state._note_initial_values()  # Of fields that the script has added since.
        elif state._bound.names:
            raise ValueError(
                "bind() belongs inside the training function, which builds its objects anew for "
                "each membership and after resuming."
            )
        try:
            if (worker := current_worker()) is None:
                return _train_at_fixed_size(state, train)
            return _train_elastically(worker, state, train)
        except (Exception, SystemExit):
            if state._checkpointer is not None:
                state._checkpointer.wait()  # The next start should find what is being written.
            raise

    return elastic


def _train_elastically(worker: ElasticWorker, state: State, train: Callable[[], T]) -> T | None:
    if worker.is_in_run:
        raise KungFuError("A function with @kf.elastic.run cannot call another.")
    worker.phase += 1
    try:
        return _train_in_each_version(worker, state, train)
    except (Exception, SystemExit) as error:
        worker.report_error(error)
        raise
    finally:
        worker.phase += 1


def _train_at_fixed_size(state: State, train: Callable[[], T]) -> T:
    world, outer = join_world(), state._after_commit
    state._sync(world, 0)
    if state._checkpointer is not None:
        state._after_commit = partial(_finish_commit, None, state, world)
    try:
        return _train_once(state, world, train)
    finally:
        state._after_commit = outer


def _train_once(state: State, world: Group, train: Callable[[], T]) -> T:
    """Calls the function, and ends what it has left open. A write that failed is made again."""
    state._on_new_membership()
    result = train()
    finish_gpu_calls()
    if state._before_commit is not None:
        state._before_commit()
    if (checkpointer := state._checkpointer) is not None:
        checkpointer.finish(world)
        if checkpointer.failures:
            state._write_checkpoint(world, PendingWrite.REQUIRED)
    state._bound.save_for_next_function(vars(state), state._last)
    return result


def _train_in_each_version(worker: ElasticWorker, state: State, train: Callable[[], T]) -> T | None:
    """Joins a version, syncs and trains, until the function returns or this worker leaves."""
    digest, is_rolled_back = None, False
    if not worker.has_state:  # A joiner gets ready now, while the members train.
        digest = state._prepare_sync()
        state._last.shared.copy_back()  # Weights that are mapped from a file get their own pages.
    if not worker.await_admission():
        return None
    worker.withdraw_error()
    save = partial(state._write_checkpoint, None, PendingWrite.REQUIRED)
    while world := worker.join_newest_version(save=save):
        results: list[T] = []
        is_training = False  # whether the fields may be ahead of the last commit
        try:
            digest = digest or state._prepare_sync(is_rolled_back)
            source, are_alike, has_gpus = _find_source(worker, state, world, digest)
            state._sync(world, source, are_alike=are_alike, is_joiner=not worker.has_state)
            _refuse_start_without_rank_0(worker, state)
            if (hand_over := state._open_hand_over) is not None and hand_over.is_arriving:
                hand_over.on_arrival = worker.note_synced
            else:
                worker.note_synced()
            if worker.is_short or label_of(state._last):
                _settle(worker, state, world)
            worker.on_new_world(world)
            is_training = True
            state._before_commit = partial(_begin_commit, worker, state)
            state._gpu_world = world if has_gpus else None
            state._after_commit = partial(_finish_commit, worker, state, world)
            results.append(_train_once(state, world, train))
            # Nobody leaves while another rank may still have to roll back.
            world.barrier()
            if worker.finish_run():
                if state._checkpointer is not None:
                    state._checkpointer.newest.forget()
                return results[0]
            worker.close_session()
        except _MembershipChange as change:
            worker.end_version(state._commit_number, change.may_leave)
            is_training = False
        except Exception as error:
            # A rollback would not come back to a write that has failed.
            is_checkpoint_error = state._checkpointer and error is state._checkpointer.error
            if is_checkpoint_error or not worker.recover_from(error):
                # Fewer workers would not mend a resume, a checkpoint or calls that do not match.
                if not is_training or isinstance(error, MismatchError):
                    worker.report_error(error, is_fatal=True)
                raise
            if results and worker.member.record.phase > worker.phase:
                return results[0]
        finally:
            state._before_commit = state._after_commit = state._gpu_world = None
            if state._open_hand_over is not None:
                state._open_hand_over.abandon()
        if is_training:
            state._roll_back()
        digest, is_rolled_back = None, is_training
    return None


def _settle(worker: ElasticWorker, state: State, world: Group) -> None:
    """Makes the changes that are due before training, and waits while below -min-np."""
    _begin_commit(worker, state)
    if worker.is_short and state._checkpointer is not None:  # No more workers may ever come.
        state._write_checkpoint(world, PendingWrite.PERIODIC)
        state._checkpointer.finish(world)
    _finish_commit(worker, state, world)
    while worker.is_short:
        worker.member.wait()
        _finish_commit(worker, state, world)


def _refuse_start_without_rank_0(worker: ElasticWorker, state: State) -> None:
    """Raises if the first rank 0 is lost, since it alone may have loaded the weights."""
    is_fresh_start = not (state._is_continuing or state._commit_number or state._loaded)
    is_lost = worker.first_rank_0 not in (None, *worker.session.members)
    if is_fresh_start and worker.phase == 1 and is_lost:
        raise KungFuError(
            "Rank 0 was lost before it had handed over its State, so whatever it had loaded is "
            "missing. Start the job again, or let -max-restarts do so."
        )


def _find_source(
    worker: ElasticWorker, state: State, world: Group, digest: int
) -> tuple[int, bool, bool]:
    """The lowest rank of those survivors that have the newest commit, and whether all have it.

    Last, whether any rank may have a GPU.
    """
    own = [worker.phase, worker.has_state, state._commit_number, digest, may_have_gpu()]
    table = world.all_gather(np.array(own, np.int64))
    reports: list[list[int]] = table[:, :-1].tolist()
    for rank, (phase, *_) in enumerate(reports):
        if phase != reports[0][0]:
            raise MismatchError(
                f"kf.elastic.run does not match across ranks: rank 0 is in its call number "
                f"{reports[0][0] // 2 + 1}, rank {rank} in number {phase // 2 + 1}.\n"
                "Every rank must call it equally often."
            )
    source = max(range(len(reports)), key=lambda rank: reports[rank][:3])
    return source, min(reports) == max(reports), bool(table[:, -1].any())


def _begin_commit(worker: ElasticWorker, state: State) -> None:
    # Keeps a script that has caught a call's error from committing half a step.
    if worker.session.has_failed():
        raise PeerLostError("The job has lost a worker, so it goes back to its last commit.")
    state._finish_hand_over()
    if not worker.has_state:
        worker.note_synced()


def _finish_commit(worker: ElasticWorker | None, state: State, world: Group) -> None:
    """Ends a commit: the ranks agree whether to write it, and whether the membership changes."""
    checkpointer = state._checkpointer
    own = (0, 0) if checkpointer is None else (checkpointer.pending, checkpointer.is_writing)
    sees_change = worker is not None and worker.sees_planned_change()
    is_changing, pending, is_writing = vote_on_change(world, sees_change, *own)
    may_leave, label = None, label_of(state._last)
    if worker is not None and is_changing and label is not None:
        may_leave = world.broadcast_object(worker.next_leavers())
        if stayers := [r for r, x in enumerate(worker.session.members) if x not in may_leave]:
            state._bound.protect(world, label, stayers)
        else:
            pending = PendingWrite.REQUIRED
    if checkpointer is not None:
        if not is_writing:
            checkpointer.finish(world)
        # Only now, so that a rank that is cut off from the job writes nothing.
        if pending:
            state._write_checkpoint(world, PendingWrite(pending))
        if is_changing:
            checkpointer.finish(world)
    if is_changing:
        raise _MembershipChange(may_leave)
