"""`Session`: all that a process has open between joining a job and leaving it."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from kungfu._core import _observing
from kungfu._core._exit import closing_timeout, end_after_failure
from kungfu._core._exit_status import is_raising
from kungfu._core._loop import LoopThread, refuse_green_threads
from kungfu.cluster import RendezvousError
from kungfu.cluster.environment import Job, Settings, discover_job, make_router
from kungfu.cluster.rendezvous import Rendezvous
from kungfu.collective import PeerLostError, Tuning
from kungfu.collective.engine import FORKED
from kungfu.collective.group import CLOSE_SECONDS, GroupCore, GroupOptions
from kungfu.collective.strategies import resolve_strategy
from kungfu.native import Arena, KungFuError
from kungfu.native.limits import can_open, explain_open_files, open_file_limit
from kungfu.transport.routing import link_fault_hooks, peers_of

T = TypeVar("T")

# A rank that is failing should not keep the job waiting.
_ABORT_SECONDS = 0.5
_STUCK_SECONDS = 10.0
_LEAST_DESCRIPTORS = 20

# The sessions of `kf.*` and of torch's process groups, from `join` to `leave`.
_open_sessions: set["Session"] = set()


class Session:
    """A router, the thread that runs it, and the group of all ranks.

    `kf.init()` makes one. So do each elastic membership and each torch process group.
    """

    core: GroupCore  # the world's, once it has joined

    def __init__(
        self,
        generation: int,
        job: Job | None = None,
        settings: Settings | None = None,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """`generation` counts earlier joins. What is not given comes from the environment."""
        refuse_green_threads()
        self._settings = settings = settings or Settings.from_environ(os.environ)
        job = job or discover_job(os.environ)
        if job.size > 1 or job.rendezvous:
            end_after_failure()
        # Asked first: the event loop aborts if it finds none, and a rank that cannot dial its
        # neighbours cannot tell them why.
        if not can_open(_LEAST_DESCRIPTORS + 3 * job.size.bit_length()):
            raise KungFuError(f"This rank cannot join: {explain_open_files(open_file_limit())}.")
        if settings.log_level is not None:
            _show_log(settings.log_level)
        self._strategy = resolve_strategy(settings.strategy, job.size)
        self._tuning = Tuning.load(settings.tuning_file) if settings.tuning_file else None
        self._rendezvous = rendezvous or Rendezvous(job, settings, generation)
        self.job = dataclasses.replace(job, secret=job.secret or self._rendezvous.find_secret())
        self._router = make_router(self.job, settings)
        # The loop needs the GIL, which the script may hold for as long as it likes.
        peers_of(self._router).mailbox.has_thread = True
        self._has_reported = False
        self.has_joined = False
        self.addresses: list[str] = []
        self._connecting: asyncio.Task[object] | None = None
        self.is_interrupted = False
        self.is_forked = False
        self.thread = LoopThread("kungfu-router")

    def join(self, arena: Arena | None, *, is_whole_job: bool = True) -> None:
        """Starts the router, swaps addresses with the other ranks, and forms the group."""
        _open_sessions.add(self)
        try:
            if is_whole_job:
                _observing.note_joining(self.job, self._settings)
            link_fault_hooks(self._router).append(_observing.count_link_faults)
            self.thread.run(self._router.start())
            if _observing.metrics is not None:
                _observing.metrics.add_router(self._router)
            self.addresses = self._exchange()
            self.thread.run(self._connect(arena))
            if is_whole_job:
                _observing.note_joined()
        except BaseException as error:
            if isinstance(error, PeerLostError):
                self.report_lost(error.ranks)
            self.leave(abort=True)
            raise

    def run(self, core: GroupCore, call: Coroutine[Any, Any, T]) -> T:
        """Runs a call of the group `core` on the router's thread, and waits for it."""
        try:
            return self.thread.run(call)
        except KungFuError as error:
            core.note_raised(error)
            raise

    def refuse_if_forked(self) -> None:
        if self.is_forked:
            raise KungFuError(FORKED)

    def interrupt(self, lost: list[int], reason: str) -> None:
        """For any thread: fails the joining and every call, now and from now on."""
        if not self.is_interrupted:
            self.is_interrupted = True
            with suppress(RuntimeError):  # The loop has closed.
                self.thread.loop.call_soon_threadsafe(self._interrupt, lost, reason)

    def leave(self, *, abort: bool) -> None:
        """Closes everything. With `abort`, it neither waits for open calls nor reports them."""
        # Closing has deadlines of its own, but they need the loop.
        orderly = 4 * max(CLOSE_SECONDS, self._settings.link_timeout)
        limit = _STUCK_SECONDS + (0 if abort else orderly)
        # Calls that nobody has waited for get the group's timeout, if the loop still turns.
        waits_for_calls = self.has_joined and not abort
        for_calls = self.core.engine.timeout if waits_for_calls else 0
        try:
            if self.has_joined and not self._has_reported:
                self._report_late()
            if waits_for_calls:
                self.thread.run(asyncio.sleep(0), at_most=limit)
            closing = self._close(_ABORT_SECONDS if abort else closing_timeout())
            self.thread.run(closing, at_most=limit + for_calls)
        except TimeoutError:
            logging.getLogger("kungfu").warning(
                "rank %d leaves with no goodbye, since its router's thread has been busy for %g s. "
                "Does a control handler block?",
                self.job.rank,
                limit,
            )
        finally:
            self.thread.stop()
            if _observing.metrics is not None:
                _observing.metrics.remove_router(self._router)
            self._rendezvous.close()
            _open_sessions.discard(self)
        was_raising = is_raising()  # Asked first, since it is always true in an `except` block.
        try:
            if waits_for_calls:
                self.core.engine.unreported.check()
        except KungFuError as error:
            if not was_raising:
                raise
            # The script's own error, or status, must not be replaced.
            logging.getLogger("kungfu").error("%s", error)

    def report_lost(self, ranks: Iterable[int]) -> None:
        """Tells the launcher, once, which ranks we lost, so that it blames them and not us."""
        if not self._has_reported:
            self._has_reported = True
            self._rendezvous.report_lost(ranks)

    def abandon_after_fork(self) -> None:
        self.is_forked = True
        self._rendezvous.abandon_after_fork()
        if self.has_joined:
            self.core.abandon_after_fork()

    def _report_late(self) -> None:
        """Has the launcher blame the ranks that calls timed out on, should this one now fail."""
        if late := self.core.timed_out_addresses() - {self._router.address}:
            self._rendezvous.report_lost([self.addresses.index(address) for address in late])

    def _exchange(self) -> list[str]:
        try:
            return self._rendezvous.exchange(self._router.address)
        except RendezvousError as error:
            if error.lost:
                raise PeerLostError(str(error), error.ranks) from None
            raise

    async def _connect(self, arena: Arena | None) -> None:
        if self.is_interrupted:
            raise KungFuError("The job changed while it formed.")
        self._connecting = asyncio.current_task()
        options = GroupOptions(
            strategy=self._strategy,
            tuning=self._tuning,
            arena=arena,
            timeout=self._settings.timeout,
            join_timeout=self._settings.join_timeout,
            stall_warning=self._settings.stall_warning,
            journal=_observing.journal,
            owns_routers=True,
        )
        self.core = await GroupCore.connect(self._router, self.addresses, "world", options)
        self.has_joined = True
        self.core.on_peer_lost = self.report_lost

    def _interrupt(self, lost: list[int], reason: str) -> None:
        if self.has_joined:
            self.core.interrupt({self.addresses[rank] for rank in lost}, reason)
        elif self._connecting is not None:
            self._connecting.cancel()

    async def _close(self, timeout: float | None) -> None:
        try:
            if self.has_joined:
                if self._has_reported or self.core.engine.is_broken:
                    timeout = _ABORT_SECONDS
                await self.core.close(timeout)
        finally:
            await self._router.close(timeout=timeout)


def collective_bytes() -> int:
    """The inputs of all collectives so far in the open sessions, torch's groups among them."""
    return sum(each.core.collective_bytes for each in list(_open_sessions) if each.has_joined)


def _show_log(level: int) -> None:
    logger = logging.getLogger("kungfu")
    logger.setLevel(level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def _after_fork() -> None:
    # They are kept for good: freeing a loop would change the parent's epoll set.
    for session in _open_sessions:
        if not session.is_forked:
            session.abandon_after_fork()


os.register_at_fork(after_in_child=_after_fork)
