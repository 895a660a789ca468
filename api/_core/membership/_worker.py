"""This process as a worker of an elastic job, from one version of the membership to the next."""

import atexit
import os
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kungfu._core import _current
from kungfu._core._children import joined_parents_world, tell_children
from kungfu._core._exit import end_after_failure, leave_at_exit
from kungfu._core._exit_status import uncaught_error
from kungfu._core._group import Group
from kungfu._core._loop import refuse_green_threads
from kungfu._core.membership._placeholders import DetachedWorld, JoinerWorld
from kungfu._core.membership._session import VersionSession, rehearse_session
from kungfu.cluster import StoreError, membership
from kungfu.cluster.environment import OUR_LAUNCHER, Job, Settings, discover_job
from kungfu.cluster.membership import WORKER_VARIABLE, JobRecord, MemberClient, WorkerStatus
from kungfu.collective import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.collective.engine import FORKED
from kungfu.native import KungFuError

# While a version forms, a rank that gives up looks lost. It gets this long to say who is at fault.
_REPORT_SECONDS = 3.0
# An interpreter's exit keeps a core busy, which the members on its host need to form their version.
_GIVE_WAY_SECONDS = 0.1
_KILLED = 128  # plus the signal, as a script's handler exits

_Save = Callable[[], None]  # writes the job's last checkpoint


class DroppedError(KungFuError):
    """The others have given up on this worker. That is a loss, and no fault of the script."""


class ElasticWorker:
    """Follows the job's record, and keeps this process connected to its newest version."""

    def __init__(self, job: Job, name: str) -> None:
        self._job, self._settings = job, Settings.from_environ(os.environ)
        self._session: VersionSession | None = None
        self._attempts = -1, 0  # a version, and how often it has formed here
        self._version_to_end = -1  # the newest version that is due to end at a commit
        self._has_reported_error = False
        self.first_rank_0: int | None = None  # rank 0's worker id, if we joined before training
        self.is_forked = False
        self.phase = 0  # goes up on entering and on leaving `kf.elastic.run`, so it is odd inside
        self.detached: DetachedWorld | None = None
        # Keeps PyTorch's default group in step. It gets each world, and may make collective calls.
        self.on_new_world: Callable[[Group], None] = lambda world: None
        self.member = MemberClient(job, self._settings, name, self._on_record)
        own = self.member.record.workers.get(self.member.id)
        self.has_state = own is not None and own.holds_state
        self._is_admitted = self.has_state
        # Its (host, port), by which a config server's list of workers names it.
        self.endpoint = (job.host, job.port) if own is None else (own.host, own.port)

    @property
    def is_in_run(self) -> bool:
        """Whether the script is inside a function with `kf.elastic.run`."""
        return self.phase % 2 == 1

    def world(self) -> Group:
        """Joins the job for a call made with no session. A joiner gets a placeholder world."""
        member, record = self.member, self.member.record
        while not (self._is_admitted or record.phase or record.is_stateless):
            self._check_still_in_job(record)
            record = member.wait()
        if self._is_admitted or (record.is_stateless and not record.phase):
            return self.join_newest_version(is_training=False)
        self._check_still_in_job(record)
        rank = record.staying.index(record.workers[member.id])
        tell_children(world := JoinerWorld(rank, [worker.host for worker in record.staying]))
        return world

    def await_admission(self) -> bool:
        """Waits to be made a member. False if the members are in a later `kf.elastic.run`."""
        if not self._is_admitted:
            rehearse_session(self._job, self._settings)
            record = self.member.apply(membership.Ready(self.member.id, self.phase))
            while self.member.status(record) is WorkerStatus.READY:
                if record.phase > self.phase and record.phase % 2:
                    return False
                record = self.member.wait()
            self._check_still_in_job(record)
            self._is_admitted = True
        return True

    def join_newest_version(self, *, is_training: bool = True, save: _Save | None = None) -> Group:
        """Connects to the newest version and returns its world, or `detached` if that lacks us.

        Training waits for -min-np workers, but a caller with `save` gets the world of those that
        there are, and waits by itself. If the last workers leave the job here, one calls `save`.
        """
        with _current.lock:
            if not self.await_admission():
                raise KungFuError("A job cannot use both kungfu.python.resize and kf.elastic.run.")
            return self._join_newest_version(is_training, save)

    def _join_newest_version(self, is_training: bool, save: _Save | None) -> Group:
        member = self.member
        while self.detached is None:
            record = member.record
            self._check_still_in_job(record)
            is_short = is_training and len(record.members) < record.policy.min_size
            if save and member.id in record.savers:
                self.close_session()
                if member.id == record.savers[0]:
                    save()
                    member.apply(membership.Saved())
                else:
                    member.wait()
            elif member.status(record) is WorkerStatus.DETACHED:
                self.close_session()
                self.detached = DetachedWorld(range(len(record.live_members)))
                _current.last_world = self.detached
                tell_children(self.detached)
                self.on_new_world(self.detached)
                if any(worker.host == self.endpoint[0] for worker in record.live_members):
                    time.sleep(_GIVE_WAY_SECONDS)
            elif self.is_in_run and record.phase < self.phase:
                member.apply(membership.PhaseChanged(record.version, self.phase))
            elif is_short and save is None:
                member.wait()
            elif _current.world is not None and self.session.number == record.version:
                return _current.world
            else:
                self.close_session()
                self._connect(record)
        return self.detached

    @property
    def session(self) -> VersionSession:
        assert self._session is not None
        return self._session

    @property
    def is_short(self) -> bool:
        """Whether the present version has fewer than -min-np members."""
        return len(self.session.members) < self.member.record.policy.min_size

    def note_sharded(self) -> None:
        """Records that members hold state that others lack, so none may simply leave."""
        if not self.member.record.is_sharded:
            self.member.apply(membership.PhaseChanged(self.session.number, is_sharded=True))

    def next_leavers(self) -> list[int]:
        """Those who should hand on their shards and leave. Joiners come first, to take some."""
        record = self.member.refresh()
        return [] if record.ready_joiners else [x.id for x in record.live_members if x.is_leaving]

    def sees_planned_change(self) -> bool:
        """Whether the record plans a change of members. Waits if our copy may be out of date."""
        self.member.hold_lease()
        return self._version_to_end >= self.session.number

    def end_version(self, progress: int, may_leave: list[int] | None = None) -> None:
        """Ends the version, as the members have voted to."""
        version = self.session.number
        if self.session.job.rank:
            self.member.await_version_after(version)
        if self.member.record.version == version:
            self.member.apply(membership.Committed(version, progress, may_leave))
        # Only now, or a peer could take the closing for a loss, and have this worker dropped.
        self.close_session()

    def note_synced(self) -> None:
        """Records that a joiner now has the state or, on rank 0, that a recovery is over."""
        record, own_id = self.member.record, self.member.id
        is_recovery = record.last_failure is not None and self.session.members[0] == own_id
        if is_recovery or not self.has_state:
            self.has_state = True
            self.member.apply(membership.Synced(own_id, self.session.number))

    def finish_run(self) -> bool:
        """Records that all have returned from their function. False if a loss came first."""
        record = self.member.apply(membership.PhaseChanged(self.session.number, self.phase + 1))
        return record.phase > self.phase

    def recover_from(self, error: Exception) -> bool:
        """Ends the version if `error` comes from a loss, and says whether it did."""
        suspects = self.session.suspects()
        if isinstance(error, StoreError | MismatchError):
            return False
        if not (suspects or self.session.is_interrupted):
            return False
        # This bug has already ended another worker. That loss did not cause it, so it stands.
        if _is_own_fault(error) and _origin_of(error) in self.member.record.errors:
            return False
        # First, so that nobody can blame us for the connections that we close.
        self._report_failure(suspects, error)
        self.close_session()
        return True

    def report_error(self, error: BaseException, *, is_fatal: bool = False) -> None:
        """Tells the job why this worker may be about to end. That counts once it is lost."""
        record = self.member.record
        is_member = self.member.status(record) is WorkerStatus.MEMBER and record.outcome is None
        if is_member and self.has_state and not self._has_reported_error and _is_own_fault(error):
            self._has_reported_error = True
            text = f"{type(error).__name__}: {_summary_of(error)}"
            report = membership.ErrorReport(_origin_of(error), text, is_fatal)
            self.member.apply(membership.Raised(self.member.id, report))

    def withdraw_error(self) -> None:
        """Takes back a reported error, which the script has caught."""
        if self._has_reported_error:
            self._has_reported_error = False
            self.member.apply(membership.Raised(self.member.id, None))

    def close_session(self) -> None:
        """Closes the present version's connections without waiting for any call."""
        _current.leave(abort=True)

    def _connect(self, record: JobRecord) -> None:
        """Connects to the record's members. If some are lost, reports them in place of raising."""
        attempt = self._attempts[1] if self._attempts[0] == record.version else 0
        self._session = VersionSession(self._job, self._settings, self.member, record, attempt)
        self.session.follow(self.member.record)
        try:
            _current.enter(self.session)
        except StoreError:
            raise
        except (KungFuError, OSError) as error:
            suspects = list(error.ranks) if isinstance(error, KungFuError) else []
            if isinstance(error, PeerLostError) or (self.has_state and not suspects):
                self._await_end(_REPORT_SECONDS)
            if not suspects and self._is_current(self.member.refresh()):
                raise
            self._report_failure(suspects, error)
        else:
            self._attempts = record.version, attempt + 1
            if not self.phase and self.first_rank_0 is None:
                self.first_rank_0 = self.session.members[0]
            self.report_first_at_exit()

    def report_first_at_exit(self) -> None:
        """Has an uncaught error reported before the groups that exist now are closed."""
        leave_at_exit(_report_uncaught)

    def _report_failure(self, ranks: list[int], error: Exception) -> None:
        """Ends the version in the record, and blames `ranks`."""
        own_id, members = self.member.id, self.session.members
        suspects, cause = [members[rank] for rank in ranks], _summary_of(error)
        what = f"was dropped on the word of rank {members.index(own_id)}: {cause}"
        if not self.has_state:
            # A joiner blames only itself, or it could evict the last worker that has the state.
            self._await_end(self._settings.link_timeout + _REPORT_SECONDS)
            suspects, what = [own_id], f"could not join: {cause}"
        if self._is_current(self.member.record):
            self.member.apply(membership.VersionFailed(self.session.number, suspects, what))

    def _await_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._is_current(self.member.record) and time.monotonic() < deadline:
            self.member.wait()

    def _is_current(self, record: JobRecord) -> bool:
        """Whether the job still runs the session's version, with this worker in it."""
        is_member = self.member.status(record) is WorkerStatus.MEMBER
        return is_member and record.version == self.session.number and record.outcome is None

    def _check_still_in_job(self, record: JobRecord) -> None:
        """Raises if the job has ended or dropped this worker. A joiner exits quietly."""
        status = self.member.status(record)
        has_ended = record.outcome is not None and status is not WorkerStatus.DETACHED
        if status is not WorkerStatus.DISMISSED and not has_ended:
            return
        if not self._is_admitted:
            raise SystemExit(0)
        self.close_session()
        reasons = [line.text for line in record.log if line.lost_worker == self.member.id]
        if reasons or record.outcome is None:
            raise DroppedError(" ".join(["The job goes on without this worker.", *reasons[-1:]]))
        raise KungFuError(f"The job has ended: {record.outcome.reason}.")

    def _on_record(self, record: JobRecord) -> None:
        """Called with each new record, on any thread."""
        self._version_to_end = record.version if record.has_planned_change else record.version - 1
        if (session := self._session) is not None:
            session.follow(record)


def _is_own_fault(error: BaseException) -> bool:
    """Whether the script raised it, and not in answer to a signal or a lost worker."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if any(isinstance(each, PeerLostError | CollectiveTimeoutError | StoreError) for each in chain):
        return False
    if isinstance(error, SystemExit):
        return bool(error.code) and not (isinstance(error.code, int) and error.code > _KILLED)
    return isinstance(error, Exception)


def _origin_of(error: BaseException) -> str:
    """The error's type and the line that raised it, which a bug shares on all workers."""
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    where = "".join(f" at {Path(code.co_filename).name}:{line}" for code, line in places[-1:])
    return type(error).__name__ + where


def _summary_of(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:300]


def vote_on_change(world: Group, sees_change: bool, *others: int) -> bytes:
    """Returns whether any rank sees a planned change, and the highest of each other vote."""
    # Its shape keeps a commit from pairing up with one of the script's own calls.
    votes = np.frombuffer(bytes((sees_change, *others)), np.uint8).reshape(1, 1, -1)
    return bytes(world.all_reduce(votes, op="max"))


_worker: ElasticWorker | None = None
_lock = threading.Lock()


def current_worker() -> ElasticWorker | None:
    """This process's worker, or None unless an elastic launcher started it."""
    global _worker
    if _worker is None and (name := os.environ.get(WORKER_VARIABLE)):
        with _lock:
            if _worker is None and (job := discover_job(os.environ)).launcher == OUR_LAUNCHER:
                if joined_parents_world() is not None:
                    return None
                refuse_green_threads()
                end_after_failure()
                _worker = ElasticWorker(job, name)
                atexit.register(_close, _worker)
                leave_at_exit(_report_uncaught)
    if _worker is not None and _worker.is_forked:
        raise KungFuError(FORKED)
    return _worker


def detached() -> bool:
    """Whether this worker was removed from the job. Its rank is then -1, and it should exit."""
    return _worker is not None and _worker.detached is not None


def _report_uncaught(*, abort: bool) -> None:
    """Reports an uncaught exception at exit. Rank 0's is fatal: nobody repeats its code."""
    error, worker = uncaught_error(), _worker
    if error is not None and worker is not None and not worker.is_forked:
        record = worker.member.record
        is_first = record.members[:1] == [worker.member.id]
        worker.report_error(error, is_fatal=is_first and not record.is_stateless)


def _close(worker: ElasticWorker) -> None:
    if not worker.is_forked:
        worker.member.close()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _worker is not None and not _worker.is_forked:
        _worker.is_forked = True
        _worker.member.abandon_after_fork()


os.register_at_fork(after_in_child=_after_fork)
