"""Getting into the job: serving or reaching its store, then founding it or joining it."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._record_client import Link
from kungfu.cli.job._spec import Plan
from kungfu.cli.store._client import StoreClient, serve_store
from kungfu.cluster.hosts import this_process
from kungfu.cluster.membership import RECORD_KEY, HostOffer, JobRecord, Offer, RecordStore, Withdraw
from kungfu.cluster.stores import (
    PortTakenError,
    RefusalMonitor,
    Store,
    StoreServer,
    fingerprint,
    open_store,
    report_refusal,
)
from kungfu.transport.addresses import is_loopback
from kungfu.transport.secret import HOW_TO_SHARE

_TERMS_FORMAT = 2
_REQUEST_TIMEOUT = 5.0
_ADVICE = "Start the job's first launcher, and check that -rendezvous, -port and -job-id match."


class _Conflict(NamedTuple):
    message: str
    is_of_secrets: bool = False


class Entry:
    def __init__(self, plan: Plan, supervisor: Supervisor) -> None:
        self.agent = os.urandom(6).hex()
        self.server: StoreServer | None = None
        self._plan = plan
        self._supervisor = supervisor
        self._options = supervisor.options

    async def serve(self, stack: contextlib.AsyncExitStack) -> None:
        """Serves the store if that falls to us. Of rivals for a -rendezvous, the first does."""
        plan = self._plan
        if plan.serve_at is not None:
            try:
                self.server = await serve_store(*plan.serve_at, plan.job_id, plan.secret)
            except LaunchError as error:
                if not (self._options.rendezvous and isinstance(error.__cause__, PortTakenError)):
                    raise
                plan.may_found = False
            else:
                stack.push_async_callback(self.server.close)
                plan.url = self.server.url

    def connect(self, stack: contextlib.AsyncExitStack) -> StoreClient:
        plan = self._plan
        client = StoreClient(plan.url, plan.job_id, plan.secret, self._supervisor)
        stack.callback(client.close)
        return client

    async def enter(self, stack: contextlib.AsyncExitStack, hosts: Sequence[HostOffer]) -> Link:
        client, supervisor = self.connect(stack), self._supervisor

        def missing() -> list[str]:
            cause = f" ({client.last_error})" if client.last_error else ""
            return [] if client.connected.done() else [f"the job's store{cause}"]

        await supervisor.wait_for_hosts(missing, _ADVICE)
        if error := client.connected.exception():
            raise LaunchError(str(error)) from error
        watched = await client.call(lambda _: self._open_store())
        stack.callback(watched.close)
        if not self._plan.may_found:
            await self._wait_for_job(client)
        refusals = await client.call(RefusalMonitor)
        try:
            record, told = await client.call(lambda store: self._offer(store, hosts))
        except LaunchError:
            # An interrupt does not stop the offer, and the job must not wait for our workers.
            await client.attempt(lambda store: RecordStore(store).apply(Withdraw(self.agent)), 2.0)
            raise
        link = Link(supervisor, client, watched, self.agent, record, told)
        stack.callback(link.close)
        if self._plan.is_open:
            client.abort_on_refusal(refusals, lambda: not has_begun(link.record))
        return link

    def _open_store(self) -> Store:
        plan, family = self._plan, self._options.family
        return open_store(
            plan.url,
            job_id=plan.job_id,
            secret=plan.secret,
            timeout=_REQUEST_TIMEOUT,
            family=family,
        )

    async def _wait_for_job(self, client: StoreClient) -> None:
        def wait(store: Store) -> None:
            raw = None
            while not self._supervisor.aborted:
                record = None if raw is None else JobRecord.decode(raw)
                if record and self._is_our_turn(record) and RecordStore(store).is_live(record):
                    return
                raw = store.wait({RECORD_KEY: raw}, 1.0).get(RECORD_KEY, raw)

        found = client.submit(wait)
        name = f"the job {self._plan.job_id!r} to start"
        await self._supervisor.wait_for_hosts(lambda: [] if found.done() else [name], _ADVICE)
        if error := found.exception():
            raise LaunchError(str(error)) from error

    def _is_our_turn(self, record: JobRecord) -> bool:
        """Under -w, a config names the first workers, so no spare host may take their place."""
        is_spare = all(site.ranks.start >= record.size for site in self._plan.sites if site.ours)
        return not (self._options.watch and is_spare and record.size and not record.next_id)

    def _offer(self, store: Store, hosts: Sequence[HostOffer]) -> tuple[JobRecord, int]:
        """Returns the record, and the serial that it had before."""
        registry, options, policy = RecordStore(store), self._options, self._plan.policy
        before = registry.read()
        conflict = before and self._conflict(store, before, hosts)
        if before and conflict and registry.is_live(before):
            _raise_conflict(store, conflict)
        grow = not options.watch and options.init_version >= 0
        if self._plan.may_found:
            size = max(options.size, policy.min_size) if options.init_version >= 0 else 0
            if options.discovery_script and size:
                size = max(size, min(sum(host.slots for host in hosts), policy.max_size))
            offer = Offer(self.agent, hosts, grow)
            record = registry.open(policy, size, offer, version=max(options.init_version, 0))
        else:
            is_expected = before is not None and self._is_expected(store, before, hosts)
            record = registry.apply(Offer(self.agent, hosts, grow and not is_expected))
        terms = json.dumps(self._terms(record) | {"network": this_process().network}).encode()
        store.compare_and_set(_terms_key(record), None, terms)
        if conflict := self._conflict(store, record, hosts):
            _raise_conflict(store, conflict)
        return record, before.serial if before and before.token == record.token else 0

    def _is_expected(self, store: Store, record: JobRecord, hosts: Sequence[HostOffer]) -> bool:
        """A host of the first launcher's list is already counted in -np, the first time."""
        return any(
            host.name in record.policy.host_order[1:]
            and store.compare_and_set(f"launchers/{record.token}/came/{host.name}", None, b"1")
            for host in hosts
        )

    def _terms(self, record: JobRecord) -> dict[str, object]:
        """What workers must share in order to connect. Only our own store checks the secret."""
        return {
            "version of KungFu": _TERMS_FORMAT,
            "secret": fingerprint(self._plan.secret, record.token),
            "-strategy": self._options.strategy or "AUTO",
        }

    def _conflict(
        self, store: Store, record: JobRecord, hosts: Sequence[HostOffer]
    ) -> _Conflict | None:
        if (raw := store.get(_terms_key(record))) is None:
            return None
        theirs = json.loads(raw)
        for name, value in self._terms(record).items():
            if theirs.get(name) != value:
                fix = HOW_TO_SHARE if name == "secret" else "Give this launcher the same."
                return _Conflict(
                    f"the job {self._plan.job_id!r} runs with another {name}. {fix} "
                    "Or start a job with another -job-id",
                    is_of_secrets=name == "secret",
                )
        names = [*(site.name for site in record.sites), *(offer.name for offer in hosts)]
        private = [name for name in names if is_loopback(name)]
        if private and theirs.get("network") != this_process().network:
            return _Conflict(
                f"the job {self._plan.job_id!r} would span machines, which cannot reach "
                f"{private[0]}. Give every launcher its address with -self or -nic"
            )
        return None


def _raise_conflict(store: Store, conflict: _Conflict) -> NoReturn:
    if conflict.is_of_secrets:
        report_refusal(store)
    raise LaunchError(conflict.message)


def has_begun(record: JobRecord) -> bool:
    """Whether the job is past waiting for the slots of its first workers, those of -np."""
    return bool(record.next_id) or not record.size or record.places is not None


def _terms_key(record: JobRecord) -> str:
    return f"launchers/{record.token}/terms"
