"""Getting into the job: serving or reaching its store, then creating it or joining it."""

import asyncio
import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import TypeVar

from kungfu.cli._errors import LaunchError
from kungfu.cli._supervisor import Supervisor
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.job._record_client import RecordClient
from kungfu.cli.job._spec import JobSpec
from kungfu.cli.store import StoreClient
from kungfu.cluster import StoreError, StoreUnreachableError
from kungfu.cluster.hosts import this_process
from kungfu.cluster.membership import RECORD_KEY, HostOffer, JobRecord, Offer, RecordStore, Withdraw
from kungfu.cluster.stores import (
    REFUSAL,
    PortTakenError,
    RefusalMonitor,
    Store,
    StoreServer,
    fingerprint,
    report_refusal,
)
from kungfu.transport.addresses import is_loopback
from kungfu.transport.secret import HOW_TO_SHARE

T = TypeVar("T")

_POLL_SECONDS = 0.5
_ID_TAKEN = (
    "a job with this id is already running in the rendezvous store. Give each job its own -job-id"
)


async def serve_store(stack: AsyncExitStack, spec: JobSpec, options: LaunchOptions) -> None:
    """Serves the store if that falls to us: of several elastic launchers, the first to bind."""
    if spec.serve_at is None:
        return
    server = StoreServer(*spec.serve_at, job_id=spec.job_id, secret=spec.secret)
    try:
        await server.start()
    except StoreError as error:
        if options.is_elastic and options.rendezvous and isinstance(error, PortTakenError):
            spec.may_create = False
            return
        advice = "Another job may be using it: choose another with -port."
        raise LaunchError(f"{error} {advice}") from error
    stack.push_async_callback(server.close)
    spec.server, spec.url, spec.port = server, server.url, server.port


def waiting_advice(spec: JobSpec) -> str:
    """What to check while other launchers, or the store, are missing."""
    if not spec.policy.is_fixed:
        return (
            "Start the job's first launcher, and check that -rendezvous, -port and -job-id match."
        )
    if not spec.accepts_launchers:
        return "Check -rendezvous, and that it is up."
    return (
        "Run this command there too, with its own -self or -nic, and check that every host can "
        "reach the first one's -port or the -rendezvous, and that the secret is the same. Or leave "
        "out -self and -nic, to start every host from here over ssh."
    )


class JobJoiner:
    """Puts this launcher's hosts in the record. Methods that take a `Store` block."""

    def __init__(self, spec: JobSpec, supervisor: Supervisor, hosts: Sequence[HostOffer]) -> None:
        self._launcher = os.urandom(6).hex()
        self._spec = spec
        self._supervisor = supervisor
        self._options = supervisor.options
        self._hosts = hosts

    async def join(self, stack: AsyncExitStack) -> RecordClient:
        spec, options, supervisor = self._spec, self._options, self._supervisor
        client = StoreClient(spec.access, supervisor)
        stack.callback(client.close)
        store_name, job_name = "the job's store", f"the job {spec.job_id!r} to start"
        if spec.policy.is_fixed:
            job_name = spec.policy.host_order[0]
            store_name = "the rendezvous store" if options.rendezvous else job_name
        await self._wait_for(client, client.connected, store_name)
        running = None
        if not spec.may_create:
            running = await self._wait_for(client, client.submit(self._find_job), job_name)
        watched = None
        # Otherwise no other launcher can write to the record, or needs to see our heartbeat.
        if spec.accepts_launchers or options.rendezvous or not spec.policy.is_fixed:
            limit = options.longest_silence
            watched = await client.call(lambda _: spec.access.open(options.family, limit))
            stack.callback(watched.close)
        refusals = await client.call(RefusalMonitor)
        try:
            record, shown = await client.call(lambda store: self._enter(store, running))
        except LaunchError:
            # An interrupt does not stop the offer, and the job must not wait for our workers.
            await client.attempt(lambda s: RecordStore(s).apply(Withdraw(self._launcher)), 2.0)
            raise
        record_client = RecordClient(spec, supervisor, client, self._launcher, record, shown)
        record_client.start(stack, watched)
        if spec.accepts_launchers:
            stack.callback(supervisor.spawn(self._abort_on_refusal(record_client, refusals)).cancel)
        return record_client

    async def _wait_for(self, client: StoreClient, future: Future[T], name: str) -> T:
        def missing() -> list[str]:
            cause = f" ({client.last_error})" if client.last_error else ""
            return [] if future.done() else [name + cause]

        await self._supervisor.wait_for_hosts(missing, waiting_advice(self._spec))
        if error := future.exception():
            raise LaunchError(str(error)) from error
        return future.result()

    async def _abort_on_refusal(self, client: RecordClient, refusals: RefusalMonitor) -> None:
        """Ends a job that stays short of launchers after one with another secret came."""
        while not client.record.has_begun:
            with suppress(StoreError):
                is_fatal = await client.store.run(lambda _: refusals.are_fatal())
                if is_fatal and not client.record.has_begun:
                    return self._supervisor.abort(REFUSAL)
            await asyncio.sleep(_POLL_SECONDS)

    def _find_job(self, store: Store) -> JobRecord | None:
        """Waits until another launcher has created the job."""
        records, raw = RecordStore(store), None
        while not self._supervisor.aborted:
            try:
                raw = store.wait({RECORD_KEY: raw}, 1.0).get(RECORD_KEY, raw)
                if (record := records.if_live(raw)) and self._is_our_turn(record):
                    # The heartbeat may have come from a job that has replaced this one.
                    if (latest := records.read()) and latest.token == record.token:
                        return latest
            except StoreUnreachableError:  # It may have been the last job's.
                time.sleep(_POLL_SECONDS)
        return None

    def _is_our_turn(self, record: JobRecord) -> bool:
        """Under -w, a config names the first workers, so no spare host may take their place."""
        is_spare = all(placed.ranks.start >= record.size for placed in self._spec.own_hosts)
        return not (self._options.watch and is_spare and record.size and not record.next_id)

    def _enter(self, store: Store, running: JobRecord | None) -> tuple[JobRecord, int]:
        """Creates the job, or joins it. Returns the record, and the serial that it had before."""
        options, policy = self._options, self._spec.policy
        grow = not (policy.is_fixed or options.watch) and options.init_version >= 0
        if running is None:
            size = max(options.size, policy.min_size) if options.init_version >= 0 else 0
            if options.discovery_script and size:
                size = max(size, min(sum(host.slots for host in self._hosts), policy.max_size))
            running = RecordStore(store).open(
                policy,
                size,
                Offer(self._launcher, self._hosts, grow),
                version=max(options.init_version, 0),
                shared_settings=self._shared_settings(self._launcher),
                once=options.once,
            )
            if running.has_finished:
                return running, running.serial
            if running.shared_settings["salt"] == self._launcher:
                return running, 0
        self._check_settings(store, running)
        records = RecordStore(store, running.token)
        if policy.is_fixed and self._take_over(records, running).outcome and self._spec.may_create:
            return self._enter(store, None)
        if grow and not self._spec.may_create:
            grow = not self._is_expected(store, running)
        return records.apply(Offer(self._launcher, self._hosts, grow)), running.serial

    def _is_expected(self, store: Store, record: JobRecord) -> bool:
        """Whether -np counts our host already: it is in the first launcher's list, and is new."""
        return any(
            host.name in record.policy.host_order[1:]
            and store.compare_and_set(f"launchers/{record.token}/came/{host.name}", None, b"1")
            for host in self._hosts
        )

    def _take_over(self, records: RecordStore, record: JobRecord) -> JobRecord:
        """Withdraws a dead launcher that has our host in a fixed job. Raises at a live one."""
        name, is_first = self._hosts[0].name, self._spec.may_create
        holders = [host.launcher for host in record.hosts if host.name == name]
        if holders and records.await_heartbeat(record, holders):
            raise LaunchError(
                _ID_TAKEN
                if is_first
                else f"another launcher already runs {name}'s part of this job. Give each host "
                "its own -self, and each job its own -port or -job-id"
            )
        if record.has_begun and not is_first:
            raise LaunchError("this job is already running. Give each job its own -job-id")
        return records.apply(*(Withdraw(each, reason="it was replaced") for each in holders))

    def _shared_settings(self, salt: str) -> dict[str, str]:
        """What launchers must share. `salt` is the id of the launcher that created the job."""
        options, spec = self._options, self._spec
        layout = ""
        if spec.policy.is_fixed:
            hosts = [(placed.host.name, placed.host.slots) for placed in spec.hosts]
            layout = repr([hosts, options.port_range, options.strategy, options.auto_recover])
        return {
            "salt": salt,
            "layout": layout and hashlib.sha256(layout.encode()).hexdigest()[:16],
            "secret": fingerprint(spec.secret, salt),  # Only our own store checks it itself.
            "-strategy": options.strategy or "AUTO",
            "-encrypt": str(spec.encrypt),
            "network": this_process().network,
        }

    def _check_settings(self, store: Store, record: JobRecord) -> None:
        spec, theirs = self._spec, record.shared_settings
        ours = self._shared_settings(theirs.get("salt", ""))
        differences = {name for name in ours if ours[name] != theirs.get(name)}
        is_rival = spec.policy.is_fixed and spec.may_create and differences & {"layout", "secret"}
        if is_rival or spec.policy.is_fixed != record.policy.is_fixed:
            raise LaunchError(_ID_TAKEN)
        if "layout" in differences:
            raise LaunchError(
                f"the launcher on {spec.policy.host_order[0]} runs another job. Give every host "
                "the same -np, hosts, -port-range, -strategy and -auto-recover, and each job its "
                "own -port or -job-id"
            )
        if "secret" in differences:
            report_refusal(store)
        for name in ("secret", "-strategy", "-encrypt"):
            if name in differences:
                fix = HOW_TO_SHARE if name == "secret" else "Give this launcher the same."
                raise LaunchError(
                    f"the job {spec.job_id!r} runs with another {name}. {fix} "
                    "Or start a job with another -job-id"
                )
        names = [host.name for host in (*record.hosts, *self._hosts)]
        if "network" in differences and (private := next(filter(is_loopback, names), None)):
            raise LaunchError(
                f"the job {spec.job_id!r} would span machines, which cannot reach {private}. "
                "Give every launcher its address with -self or -nic"
            )
