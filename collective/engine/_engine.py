"""Owns a group's C engine, and stops it when the membership says that calls cannot complete."""

import asyncio
import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from kungfu.collective._errors import PeerLostError
from kungfu.collective.engine._lanes import Lanes
from kungfu.collective.engine._nccl import Launch, NcclCalls
from kungfu.collective.engine._open_tasks import OpenTask, OpenTasks
from kungfu.collective.engine._stalls import Stalls
from kungfu.collective.handle import UnreportedFailure
from kungfu.collective.layout import RankLayout
from kungfu.collective.membership import Board, Cause, LastCalls, Membership, explain_stop
from kungfu.collective.programs import Compiler
from kungfu.native import Arena, KungFuError, Shortcut, cuda_error_text, ffi, lib
from kungfu.native.limits import explain_errno, no_memory_for

# A rank may exit without a goodbye just after its last call, which others are still finishing.
# So a loss stops the engine only once nothing has moved for this long.
_LOSS_GRACE_SECONDS = 0.25
# A closed lane does not say whose fault it is. The membership gets this long to say.
_LANE_GRACE_SECONDS = 0.4
# How often the loop looks at calls that nobody may be waiting for.
_POLL_SECONDS = 0.05
# Ranks match calls by key: a count from 1, a name's hash, or for a task's later requests the
# place of the one before in the agreed order. A high bit marks each of the last two kinds.
NAMED_KEY, CONTINUATION_KEY = 1 << 63, 1 << 62

_open_engines: set["Engine"] = set()
gpu_engines: set["Engine"] = set()  # those of them that have offered NCCL a call
pre_call_hooks: set[Callable[[], None]] = set()


def add_pre_call_hook(hook: Callable[[], None]) -> None:
    """Has `hook` run before every call. JAX uses it to wait for calls that a step has queued."""
    pre_call_hooks.add(hook)
    for engine in tuple(_open_engines):
        engine.shortcuts.clear()


# Registered on import, so that it runs after any hook that leaves in good order.
@atexit.register
def _halt_open_engines() -> None:
    """Ends every worker thread, before the interpreter frees the arrays that it works on."""
    for engine in tuple(_open_engines):
        engine.halt()


class Engine:
    """A group's C engine. It is made and closed on the router's loop, and used from any thread."""

    def __init__(
        self,
        membership: Membership,
        layout: RankLayout,
        compiler: Compiler,
        board: Board,
        arena: Arena | None,
        recorder: Any,
        nccl: NcclCalls,
        *,
        timeout: float,
        stall_warning: float,
    ) -> None:
        self.membership, self.layout = membership, layout
        self.compiler, self.arena, self.nccl = compiler, arena, nccl
        self.timeout, self.stall_warning = timeout, stall_warning
        self.loop, self.loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self.tasks = OpenTasks()
        self.unreported = UnreportedFailure()
        self.stalls = Stalls()
        self.shortcuts: dict[int, Shortcut] = {}
        self.on_peer_lost: Callable[[Iterable[int]], None] = lambda ranks: None
        self.has_failed = False
        self.is_forked = False
        self._is_polling = False
        self._own_causes: list[tuple[float, Cause]] = []
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._process = os.getpid()
        self._notifier = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        hops = layout.hops()
        self._setup = {
            "rank": layout.rank,
            "size": layout.size,
            "doorbell": board.wakeup_fd,
            "notifier": self._notifier,
            "oversubscribed": layout.is_oversubscribed,
            "hops": ffi.new("kf_hop[]", hops),
            "hop_count": len(hops),
            "board": ffi.NULL if board.mapping is None else board.mapping.pointer,
            "member": layout.member,
            "member_count": len(layout.members),
            "doorbells": ffi.new("int[]", board.doorbells),
            "arenas": ffi.new("int[]", board.arenas),
            "recorder": recorder,
        }
        if not (native := lib.kf_engine_new(ffi.new("kf_setup *", self._setup))):
            os.close(self._notifier)
            raise no_memory_for("a group")
        self.native = ffi.gc(native, lib.kf_engine_free)
        _open_engines.add(self)

    def start(self, lane_name: str) -> None:
        """Dials the lanes that every call needs, and begins to listen to the C engine."""
        blame = self._blame_unless_stopped
        self.lanes = Lanes(self.native, self.membership, lane_name, self.timeout, blame)
        self.lanes.need(hop.peer for hop in self.layout.hops())
        self.loop.add_reader(self._notifier, self._notified)
        self.membership.has_call = lambda key: _includes(self.calls_made(), key)
        self.membership.on_leaving = self._poll_soon

    @property
    def is_broken(self) -> bool:
        return self.has_failed or any(cause.kind != "left" for _, cause in self.membership.history)

    def causes(self) -> list[tuple[float, Cause]]:
        """Every reason to stop that this rank has heard of or found, with its time, in order."""
        return sorted([*self.membership.history, *self._own_causes], key=lambda entry: entry[0])

    def calls_made(self) -> LastCalls:
        names = list(self.tasks.keyed)  # First, since a name goes once its call has finished.
        finished, unnamed = lib.kf_engine_finished(self.native), lib.kf_engine_unnamed(self.native)
        return LastCalls(finished, unnamed, names)

    def finish_unattended(self, task: OpenTask) -> None:
        """Has the loop finish a task unless a waiter does first. For any thread, and finalizers."""
        # The loop polls, because waking it at each call's end would slow those that are waited for.
        self.tasks.unattended[task] = self.tasks.unpolled[task] = None
        self._poll_soon()

    def watch_kernel(self, launch: Launch) -> None:
        """Has the loop keep a call's deadline after it has returned. For any thread."""
        if self in _open_engines:
            gpu_engines.add(self)
            self.nccl.watch(launch)
            self._poll_soon()

    def stop_because_of(self, cause: Cause) -> None:
        """Ends the calls that can no longer complete."""
        if cause.kind != "lost":
            lib.kf_engine_stop(self.native, cause.finished)
        elif "loss" not in self._timers:
            self._stop_when_idle(None)
        self._abort_kernels(cause)

    def give_up(self, cause: Cause) -> None:
        """Ends every call here, and tells the other ranks why. For any thread."""
        cause = cause._replace(finished=lib.kf_engine_finished(self.native))
        self._own_causes.append((time.monotonic(), cause))
        lib.kf_engine_stop(self.native, 0)
        self.call_on_loop(self.membership.announce, cause)
        self._abort_kernels(cause)

    def detach(self, call: Any, label: str) -> None:
        """Moves the call to copies of its arrays, or else fails the group. For any thread."""
        if not lib.kf_detach(self.native, call):
            text = f"was interrupted in {label}, whose arrays cannot be set aside."
            self.give_up(Cause("failed", self.layout.rank, text=text))
            while lib.kf_wait(self.native, call, _LOSS_GRACE_SECONDS) == lib.KF_PENDING:
                pass

    def call_on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, and the group with it.
            self.loop.call_soon_threadsafe(function, *arguments)

    def error_for(self, label: str) -> KungFuError:
        """The error that says why a call was stopped. For any thread."""
        self._notice_own_fault()
        finished = lib.kf_engine_finished(self.native)
        error = explain_stop(label, self.layout.rank, finished, self.causes())
        if isinstance(error, PeerLostError):
            self.has_failed = True
            self.on_peer_lost(error.ranks)
        return error

    def close(self) -> int:
        """Ends every call. Returns how many had finished."""
        self.halt()
        _open_engines.discard(self)
        gpu_engines.discard(self)
        self.shortcuts.clear()
        self.arena = None
        for timer in self._timers.values():
            timer.cancel()
        self.loop.remove_reader(self._notifier)
        self.tasks.notify(list(self.tasks.watched))
        os.close(self._notifier)
        return int(lib.kf_engine_finished(self.native))

    def abandon_after_fork(self) -> None:
        self.is_forked = True
        self.shortcuts.clear()

    def halt(self) -> None:
        """Ends every call and the worker, after which no lane is touched. For any thread."""
        if os.getpid() == self._process:
            lib.kf_engine_close(self.native)

    def _poll_soon(self) -> None:
        if not self._is_polling and not self.is_forked:
            self._is_polling = True
            self.call_on_loop(self.loop.call_later, _POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        self._is_polling = False
        self.tasks.poll()
        if self not in _open_engines:
            return
        self._stop_if_deadlocked()
        self._notice_nccl_failure()
        if self.nccl.poll() or self.tasks.unpolled or self.membership.leaving:
            self._poll_soon()

    def _stop_if_deadlocked(self) -> None:
        """Gives up if a call waits for a rank that is leaving, and so will never make it."""
        finished = lib.kf_engine_finished(self.native)
        gone = {cause.rank for _, cause in self.membership.history}
        for rank, (_, calls) in self.membership.leaving.items():
            if rank != self.layout.rank and rank not in gone and calls.finished <= finished:
                keys = filter(None, (task.unagreed_key() for task in tuple(self.tasks.all)))
                if not all(_includes(calls, key) for key in keys):
                    text = "is leaving, and has not made every call that others have."
                    return self.give_up(Cause("failed", rank, text=text))

    def _stop_when_idle(self, progress_before: int | None) -> None:
        progress = lib.kf_engine_progress(self.native)
        if progress == progress_before:
            lib.kf_engine_stop(self.native, 0)
        else:
            timer = self.loop.call_later(_LOSS_GRACE_SECONDS, self._stop_when_idle, progress)
            self._timers["loss"] = timer

    def _notified(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._notifier)
        self._notice_own_fault()
        self._notice_nccl_failure()
        fault = lib.kf_engine_fault(self.native)
        if fault.kind == lib.KF_LANE_FAULT and "lane" not in self._timers:
            cause = self.lanes.by_rank[fault.peer].stream.failure or os.strerror(fault.code)
            reason = f"its connection to rank {self.layout.rank} failed ({cause})"
            self._timers["lane"] = self.loop.call_later(
                _LANE_GRACE_SECONDS, self._blame_unless_stopped, fault.peer, reason
            )
        ended = list(iter(lambda: lib.kf_take_ended(self.native), 0))
        self.tasks.notify(list(self.tasks.watched) if fault.kind else reversed(ended))

    def _blame_unless_stopped(self, peer: int, reason: str) -> None:
        finished = lib.kf_engine_finished(self.native)
        if peer == self.layout.rank:
            self.give_up(Cause("failed", peer, text=reason))
        elif not any(cause.finished <= finished for _, cause in self.membership.history):
            self.membership.announce(Cause("lost", peer, text=reason))

    def _notice_nccl_failure(self) -> None:
        if "nccl" not in self._timers and (failure := self.nccl.failure) is not None:
            # As with a lane, a lost rank is the likely cause. A stopped engine gives no text.
            grace = _LANE_GRACE_SECONDS if failure else 0
            self._timers["nccl"] = self.loop.call_later(grace, self._blame_nccl, failure)

    def _blame_nccl(self, failure: str) -> None:
        if failure and not self.nccl.is_aborted:
            self.give_up(Cause("failed", self.layout.rank, text=f"had NCCL fail: {failure}."))
        self._abort_kernels(None)

    def _abort_kernels(self, cause: Cause | None) -> None:
        if not self.nccl.abort(cause):
            return
        is_lost = cause is not None and cause.kind == "lost"
        if not is_lost:  # Calls that others have finished may still wait for NCCL here.
            lib.kf_engine_stop(self.native, 0)
        spoilt, finished = self.nccl.spoilt_calls(), lib.kf_engine_finished(self.native)
        label = spoilt[0] if spoilt else "A call on the GPU"
        error = explain_stop(label, self.layout.rank, finished, self.causes())
        if spoilt:
            text = "On rank %d, the results of %d call(s) on the GPU are garbage: %s"
            logging.getLogger("kungfu").warning(text, self.layout.rank, len(spoilt), error)
        # If this news is late, a peer's abort has ended kernels here that count as finished.
        if spoilt or (self.nccl.launches and not is_lost):
            self.unreported.note_failure(error, self.nccl.last_offer)

    def _notice_own_fault(self) -> None:
        fault = lib.kf_engine_fault(self.native)
        if fault.kind > lib.KF_LANE_FAULT and not self._own_causes:
            if fault.kind == lib.KF_DEVICE_FAULT:
                text = f"could not copy a GPU array: {cuda_error_text(-fault.code)}"
            elif fault.kind == lib.KF_PROTOCOL_FAULT:
                sender = "another rank" if fault.peer < 0 else f"rank {fault.peer}"
                text = f"got a garbled message from {sender}. Check the hosts' memory and network."
            else:
                text = f"could not go on: {explain_errno(fault.code)}."
            self.give_up(Cause("failed", self.layout.rank, text=text))


def _includes(calls: LastCalls, key: int) -> bool:
    if key & NAMED_KEY:
        return key in calls.open_names
    return bool(key & CONTINUATION_KEY or key <= calls.unnamed)
