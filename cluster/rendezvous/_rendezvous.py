"""One rank's use of the store, from joining its job to leaving it."""

import atexit
import logging
import os
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from kungfu.cluster._errors import (
    ConfigurationError,
    RendezvousError,
    StoreError,
    StoreUnreachableError,
)
from kungfu.cluster.environment._job import OUR_LAUNCHER, Job
from kungfu.cluster.environment._launchers import TORCHRUN
from kungfu.cluster.environment._settings import Settings
from kungfu.cluster.rendezvous._follower import RendezvousFollower
from kungfu.cluster.rendezvous._leader import RendezvousLeader
from kungfu.cluster.rendezvous._participant import POLL_INTERVAL, JoinTimer, Participant
from kungfu.cluster.rendezvous._records import PING
from kungfu.cluster.rendezvous._reports import report_loss
from kungfu.cluster.stores._open import connect_once
from kungfu.cluster.stores._refusals import RefusalMonitor
from kungfu.cluster.stores._socket_server import (
    ForeignAddressError,
    PortTakenError,
    StoreServerThread,
)
from kungfu.cluster.stores._store import BEST_EFFORT_TIMEOUT, Store, best_effort, pause_before_retry
from kungfu.cluster.stores._torch import serve_torch_store_if_absent
from kungfu.cluster.stores._url import StoreUrl, parse_store_url
from kungfu.transport.secret import default_secret

logger = logging.getLogger("kungfu")

# Rank 0 waits this long for whatever holds its port to answer as a store.
_PORT_HOLDER_TIMEOUT = 2.0


class Rendezvous:
    """Finds the other ranks. It holds this rank's claim from `exchange` until `close`.

    `generation` counts the earlier `Rendezvous` objects that this process made for this job.
    """

    def __init__(self, job: Job, settings: Settings, generation: int = 0) -> None:
        self._job = job
        self._settings = settings
        self._generation = generation
        self._store: Store | None = None
        self._served: StoreServerThread | None = None
        self._participant: Participant | None = None
        self._ping_thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._used = False
        self._abandoned = False

    def find_secret(self) -> bytes:
        """The job's secret, whether or not one was given. It may wait for PyTorch's store."""
        job = self._job
        if not job.secret:
            if job.size == 1:
                secret = os.urandom(16)
            elif job.rendezvous and (url := parse_store_url(job.rendezvous)).scheme == "torch":
                secret = self._share_secret(url)
            else:
                try:
                    secret = default_secret()
                except ConfigurationError:
                    self._announce_missing_secret()
                    raise
            self._job = replace(job, secret=secret)
        return self._job.secret

    def exchange(self, address: str) -> list[str]:
        """Publishes this rank's address, and returns every rank's in rank order."""
        job = self._job
        if self._used or self._abandoned:
            raise RendezvousError("A Rendezvous serves one exchange. Make a new one.")
        self._used = True
        if job.size == 1:
            return [address]
        if job.rendezvous is None:
            raise ConfigurationError(f"A job of {job.size} ranks needs KUNGFU_RENDEZVOUS.")
        self.find_secret()
        url = parse_store_url(job.rendezvous)
        try:
            addresses = self._join(url, address)
        except BaseException:
            # The store stays open for `report_lost`.
            self._leave()
            raise
        if isinstance(self._participant, RendezvousLeader):
            answer = partial(self._answer_pings, self._participant)
            self._ping_thread = threading.Thread(target=answer, name="kungfu-pings", daemon=True)
            self._ping_thread.start()
            # A daemon thread that is inside PyTorch when Python ends aborts the process.
            atexit.register(self._stop_answering)
        elif job.launcher == TORCHRUN.name and url.scheme == "torch":
            # That store may end with rank 0, and PyTorch prints a stack trace if we use it then.
            # torchrun reads no reports, and restarts all ranks together.
            self._participant = None
            self._disconnect()
        return addresses

    def report_lost(self, ranks: Iterable[int]) -> None:
        """Tells the launcher that this rank fails because of `ranks`. Quick, and never raises."""
        if (store := self._store) is not None and not self._abandoned:
            best_effort(lambda: report_loss(store, self._job.rank, self._job.size, ranks))

    def close(self) -> None:
        if self._abandoned:
            return
        atexit.unregister(self._stop_answering)
        self._stop_answering()
        self._leave()
        self._disconnect()
        served, self._served = self._served, None
        if served is not None:
            served.close()

    def abandon_after_fork(self) -> None:
        """In a forked child, drops the inherited descriptors without disturbing the parent."""
        self._abandoned = True
        for owner in (self._store, self._served):
            if owner is not None:
                owner.abandon_after_fork()

    def _announce_missing_secret(self) -> None:
        """Gets refused for a random secret, so that the others do not wait for this rank."""
        timeout = min(self._settings.join_timeout, RefusalMonitor.grace)
        brief = replace(self._settings, join_timeout=timeout)
        outsider = Rendezvous(replace(self._job, secret=os.urandom(16)), brief)
        with closing(outsider), suppress(RendezvousError):
            outsider.exchange("")

    def _share_secret(self, url: StoreUrl) -> bytes:
        """Agrees on a random secret in PyTorch's store, trusting its readers as PyTorch does."""
        job, family, timeout = self._job, self._settings.family, self._settings.join_timeout
        timer = JoinTimer(job, timeout)
        if job.rank == 0:
            self._serve(url)
        while True:
            try:
                with connect_once(url, job.job_id, b"", family, timeout, timer.time_left) as store:
                    while not (secret := store.get("secret")):
                        store.compare_and_set("secret", None, os.urandom(32))
                    return secret
            except StoreUnreachableError as error:
                timer.check(list, str(error))
                pause_before_retry(timer.waited)

    def _join(self, url: StoreUrl, address: str) -> list[str]:
        job, settings = self._job, self._settings
        timer = JoinTimer(job, settings.join_timeout)
        rank_0_serves = url.scheme in ("tcp", "unix") and job.launcher != OUR_LAUNCHER
        server = [0] if rank_0_serves and job.rank != 0 else []

        def blame_store(problem: str) -> None:
            if rank_0_serves:
                problem += " It is rank 0 that serves it, so its host must be rank 0's."
            timer.check(lambda: server, problem)

        while True:
            taken = self._serve(url) if job.rank == 0 else None
            must_answer_soon = taken is not None and rank_0_serves
            time_left = _PORT_HOLDER_TIMEOUT if must_answer_soon else timer.time_left
            try:
                self._store = connect_once(
                    url, job.job_id, job.secret, settings.family, settings.join_timeout, time_left
                )
                role = RendezvousLeader if job.rank == 0 else RendezvousFollower
                self._participant = role(self._store, job, self._generation, timer)
                # Our own store freezes with the rank or launcher that serves it.
                self._store.on_silence = lambda error: blame_store(str(error))
                try:
                    return self._participant.run(address)
                finally:
                    self._store.on_silence = None
            except StoreUnreachableError as error:
                participant, self._participant = self._participant, None
                self._disconnect()
                if participant is not None and participant.committed:
                    if server:
                        raise RendezvousError(
                            f"rank 0 left before job {job.job_id!r} had formed. {error}", [0], True
                        ) from error
                    raise
                if must_answer_soon and participant is None and timer.waited > _PORT_HOLDER_TIMEOUT:
                    raise StoreError(f"{taken} Name another in KUNGFU_RENDEZVOUS.") from error
                # It is not up yet, or it was the store of rank 0's previous session.
                blame_store(str(error))
                pause_before_retry(timer.waited)

    def _serve(self, url: StoreUrl) -> PortTakenError | None:
        """Starts the store unless someone else, such as our launcher, has its address."""
        job, family = self._job, self._settings.family
        if url.scheme in ("tcp", "unix") and self._served is None:
            try:
                self._served = StoreServerThread(url, job.job_id, job.secret, job.host, family)
            except ForeignAddressError as error:
                logger.debug("%s", error)
            except PortTakenError as error:
                return error
        elif url.scheme == "torch":
            serve_torch_store_if_absent(url, family)
        return None

    def _answer_pings(self, leader: RendezvousLeader) -> None:
        """Shows a second job with our id, on another machine, that this one still runs."""
        while not self._closing.wait(POLL_INTERVAL):
            try:
                leader.answer_ping(leader.store.get(PING))
            except StoreError:
                # A job that has formed does not need its store, which may be back later.
                self._closing.wait(10 * POLL_INTERVAL)

    def _stop_answering(self) -> None:
        if self._ping_thread is not None and not self._abandoned:
            self._closing.set()
            self._ping_thread.join(BEST_EFFORT_TIMEOUT)

    def _leave(self) -> None:
        participant, self._participant = self._participant, None
        if participant is not None:
            best_effort(participant.leave)

    def _disconnect(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()
