"""A group's use of NCCL: which calls it is offered, and what becomes of their kernels.

A call returns while its kernel is only queued. Until that has finished, its deadline still holds,
and a failure of the group aborts it, which leaves garbage in a result that the script already has.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kungfu.collective.engine._call import NativeCall
from kungfu.collective.layout import RankLayout
from kungfu.collective.membership import Cause
from kungfu.collective.operations import hash_text
from kungfu.collective.programs import NcclProgram
from kungfu.native import checked, ffi, gpu_identity, lib, load_nccl
from kungfu.native.limits import no_memory_for
from kungfu.transport.arrays import View
from kungfu.transport.timers import Deadline

logger = logging.getLogger("kungfu")

_LONGEST_CONNECT_SECONDS = 120.0
_CLOSE_SECONDS = 5.0
# Launches whose abort has not ended, and so may still write to their arrays.
_stuck: list[object] = []


class NcclUse(NamedTuple):
    """What a group has done with NCCL on this rank."""

    calls: int
    problem: str  # Why all its calls take the host path, once that is known.
    is_unsuited: bool  # Whether that is the job's nature: its GPUs are shared, or it is encrypted.


@dataclass(slots=True, eq=False)
class Launch:
    """A call that NCCL was offered, until it is known to have no kernel or that has finished."""

    label: str
    native: Any  # its `kf_call`
    gpu: Any  # its `kf_gpu_call`
    views: list[View]  # those that must outlive the kernel
    check_stall: Callable[[Any], object]
    has_returned: bool = False


class NcclCalls:
    """Owns a group's communicator, which its first GPU array makes. For any thread.

    So each membership of an elastic job has a new one. Shrinking or growing one would need a recent
    NCCL, and the help of every survivor.
    """

    def __init__(self, layout: RankLayout, label: str, *, is_encrypted: bool) -> None:
        self._layout, self._label = layout, label
        self._must_encrypt = is_encrypted and len(set(layout.hosts)) > 1
        self._lock = threading.RLock()
        self._native: Any = None
        self._device: int | None = None
        self._launches: list[Launch] = []
        self.last_offer = -math.inf
        self._is_decided = self.is_aborted = self._is_unsuited = False
        # Why all calls take the host path, once that is known.
        self.problem = ""

    def offer(self, call: NativeCall, program: NcclProgram, group_timeout: float) -> bool:
        """Has the engine offer NCCL for the call, if this rank's arrays suit it."""
        views = call.views
        if self.problem or any(view.device is None for view in views):
            return False
        devices = {view.device.device for view in views if view.device} - {None}
        if self._native is None and len(devices) == 1:
            self._open(next(iter(devices)), group_timeout)
        if self._native is None or devices - {self._device} or not _fits(call, program):
            return False
        call.nccl_program, self.last_offer = program, time.monotonic()
        call.gpu.communicator, call.gpu.program = self._native, program.native
        call.gpu.must_finish = not all(view.follows_streams for view in views)
        return True

    def watch(self, launch: Launch) -> None:
        with self._lock:
            self._launches.append(launch)

    def note_verdict(self) -> None:
        """Tells the user, once, if the ranks have decided against NCCL."""
        if not self._is_decided:
            with self._lock:
                status = lib.kf_communicator_look(self._native)
                if not self._is_decided and status.verdict != lib.KF_UNTRIED:
                    self._is_decided = True
                    self._explain(status)

    def order(self, call: NativeCall, stream: int) -> None:
        """Makes later work on the stream wait for the call's kernel, if it has one."""
        if launch := call.gpu.launch:
            deadline = Deadline(_CLOSE_SECONDS)
            while checked(lib.kf_communicator_order(self._native, launch, stream)):
                if not deadline.time_left:
                    return
                time.sleep(0.005)

    def is_lost(self, call: NativeCall) -> bool:
        """Whether the call's kernel has been aborted."""
        return self.is_aborted and call.gpu.launch > self.finished

    def use(self) -> NcclUse:
        return NcclUse(self.launches, self.problem, self._is_unsuited)

    @property
    def launches(self) -> int:
        """How many calls it has been given."""
        return 0 if self._native is None else int(lib.kf_communicator_look(self._native).launches)

    @property
    def finished(self) -> int:
        """How many of their kernels have ended, and not by an abort."""
        return 0 if self._native is None else int(lib.kf_communicator_look(self._native).finished)

    @property
    def is_busy(self) -> bool:
        """Whether a kernel has yet to finish, or never will."""
        return self.finished < self.launches

    @property
    def may_yet_finish(self) -> bool:
        """Whether a kernel is unfinished, and not aborted."""
        return self.is_busy and not self.is_aborted

    @property
    def failure(self) -> str | None:
        """Why the communicator has stopped since it passed its check. Empty if it was told to."""
        if self._native is None:
            return None
        status = lib.kf_communicator_look(self._native)
        return _failure_in(status) if status.failure and status.verdict == lib.KF_PROVEN else None

    def poll(self) -> bool:
        """Forgets what has finished, and times the kernels of the rest. Returns whether any are."""
        if not self._launches or self.is_aborted:
            return False
        with self._lock:
            finished, launches, self._launches = self.finished, self._launches, []
            queued = []
            for launch in launches:
                if lib.kf_call_state(launch.native) == lib.KF_PENDING:
                    self._launches.append(launch)
                elif launch.gpu.launch > finished:
                    queued.append(launch)
            self._launches += queued
        for launch in queued:
            launch.check_stall(launch.native)
        return bool(self._launches)

    def abort(self, cause: Cause | None) -> bool:
        """Aborts the communicator, and says so, unless the cause lets its kernels finish."""
        with self._lock:
            if self._native is None or self.problem or self.is_aborted:
                return False
            status = lib.kf_communicator_look(self._native)
            if cause is not None and cause.kind == "left":
                if status.finished == status.launches or status.newest_order < cause.finished:
                    return False
            self.is_aborted = True
            lib.kf_communicator_abort(self._native)
            return True

    def spoilt_calls(self) -> list[str]:
        """After an abort, the labels of the calls that have returned garbage."""
        launches, finished = self._launches, self.finished
        return [each.label for each in launches if each.has_returned and each.gpu.launch > finished]

    async def close(self) -> None:
        """Waits until nothing more is written to any array. The engine must be closed."""
        if self._native is None:
            return
        lib.kf_communicator_close(self._native)
        deadline = Deadline(_CLOSE_SECONDS)
        while lib.kf_communicator_look(self._native).is_running and deadline.time_left:
            await asyncio.sleep(0.001 + deadline.waited / 10)
        if lib.kf_communicator_look(self._native).is_running and self.is_busy:
            text = "On rank %d, NCCL has not stopped after %g s. Is the GPU stuck?"
            logger.warning(text, self._layout.rank, _CLOSE_SECONDS)
            _stuck.append(self._launches)
        else:
            self._launches.clear()

    def _open(self, device: Any, group_timeout: float) -> None:
        rank, size = self._layout.rank, self._layout.size
        with self._lock:
            if self._native is not None or self.problem:
                return
            if self._must_encrypt:
                self._is_unsuited = True
                return self._decline("NCCL would not encrypt what crosses the network")
            if (nccl := load_nccl()).problem:
                is_news = not nccl.is_absent and not self._layout.member
                return self._decline(nccl.problem, is_news=is_news)
            group, gpu = hash_text(self._label), hash_text(gpu_identity(device, rank))
            # The rest of the timeout is for the host path, should this one fail.
            seconds = min(group_timeout / 2, _LONGEST_CONNECT_SECONDS)
            setup = ffi.new("kf_communicator_setup *", (rank, size, device, group, gpu, seconds))
            if not (native := lib.kf_communicator_new(setup)):
                raise no_memory_for("NCCL")
            self._device, self._native = device, ffi.gc(native, lib.kf_communicator_free)

    def _explain(self, status: Any) -> None:
        is_own = status.rank == self._layout.rank
        if status.verdict == lib.KF_GPU_SHARED:
            self._is_unsuited = True
            self._decline(f"rank {status.rank} shares its GPU with another")
        elif status.verdict == lib.KF_VERSIONS_DIFFER:
            self._decline("the ranks have different versions of NCCL. Install one", is_news=is_own)
        elif status.verdict == lib.KF_CHECK_FAILED:
            how = f": {_failure_in(status)}" * is_own
            problem = f"NCCL failed its check on rank {status.rank}{how}. NCCL_DEBUG=WARN says more"
            self._decline(problem, is_news=is_own)

    def _decline(self, problem: str, *, is_news: bool = False) -> None:
        self.problem = problem
        level = logging.WARNING if is_news else logging.INFO
        logger.log(level, "GPU arrays go through host memory, since %s.", problem)


def _failure_in(status: Any) -> str:
    return str(ffi.string(status.failure).decode(errors="replace").rstrip(". "))


def _fits(call: NativeCall, program: NcclProgram) -> bool:
    """Whether the arrays are aligned, and overlap only as NCCL allows."""
    source, target = call.request.source, call.request.target
    if any(view.address % program.alignment for view in call.views):
        return False
    if source is None or target is None or not source.overlaps(target):
        return True
    return source.address - target.address == program.in_place_offset
