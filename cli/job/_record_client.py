"""The launcher's use of the membership record: the newest record in, events out in order."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

from kungfu.cli._supervisor import Supervisor
from kungfu.cli.job._spec import JobSpec
from kungfu.cli.store import StoreClient
from kungfu.cluster import StoreError
from kungfu.cluster.membership import (
    Event,
    JobRecord,
    RecordStore,
    RecordWatcher,
    RefusedError,
    decide,
)
from kungfu.cluster.stores import RECONNECT_SECONDS, Store

_POLL_SECONDS = 0.25


class RecordClient:
    """Keeps `record` up to date, sends heartbeats, and aborts the job if the store is lost.

    The only launcher of a fixed job decides alone, and the store just gets copies. So that job
    neither waits for the store nor fails with it.
    """

    def __init__(
        self,
        spec: JobSpec,
        supervisor: Supervisor,
        store: StoreClient,
        launcher: str,
        record: JobRecord,
        shown: int,
    ) -> None:
        """Log lines up to serial `shown` are not printed."""
        self.store = store
        self.launcher = launcher
        self.record = record
        self.on_record: list[Callable[[JobRecord], None]] = []
        self.is_cut_off = False
        self._spec = spec
        self._supervisor = supervisor
        self._console = supervisor.console
        self._decides_alone = spec.policy.is_fixed and not spec.accepts_launchers
        self._unsent: list[Sequence[Event]] = []
        self._show_log(record, shown)

    def start(self, stack: AsyncExitStack, watched: Store | None) -> None:
        """Runs until `stack` closes. `watched` is the watcher's own connection."""
        stack.callback(self._supervisor.spawn(self._deliver()).cancel)
        if watched is not None:
            watcher = RecordWatcher(
                watched, lambda record, _: self.adopt_from_thread(record), launcher=self.launcher
            )
            stack.callback(watcher.close)
            if not self._decides_alone:
                checking = self._check_store(watcher, watched.persistent)
                stack.callback(self._supervisor.spawn(checking).cancel)

    @property
    def is_settled(self) -> bool:
        """Whether the store, and so `record`, reflects all that was sent."""
        return not self._unsent

    @property
    def other_launchers(self) -> list[str]:
        return [launcher for launcher in self.record.launchers if launcher != self.launcher]

    @property
    def own_hosts(self) -> list[str]:
        return [host.name for host in self.record.hosts if host.launcher == self.launcher]

    def send(self, *events: Event) -> None:
        """Has the events take effect together, however long the store is away."""
        if self._decides_alone:
            self._adopt(decide(self.record, events, time.time()))
        self._unsent.append(events)
        self._supervisor.notify()

    def adopt_from_thread(self, record: JobRecord) -> None:
        self._supervisor.call_from_thread(self._adopt, record)

    async def _deliver(self) -> None:
        while True:
            await self._supervisor.wait(lambda: self._unsent)
            # One refused event would void its batch, but a running fixed job has none refused.
            batch = self._unsent[: None if self._spec.policy.is_fixed else 1]
            events = [event for together in batch for event in together]
            try:
                self._adopt(await self.store.run(functools.partial(self._write, events)))
            except RefusedError as error:
                self._console.warn(str(error))
            except StoreError:
                if not self._decides_alone:
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
            del self._unsent[: len(batch)]
            self._supervisor.notify()

    def _write(self, events: Sequence[Event], store: Store) -> JobRecord:
        records = RecordStore(store)
        if self._decides_alone:
            records.overwrite(record := self.record)
            return record
        current = records.read()
        if current is not None and current.token != self.record.token:
            return current
        return records.apply(*events)

    def _adopt(self, record: JobRecord) -> None:
        if record.token != self.record.token:
            self._cut_off("the job has ended, and another has taken its -job-id")
        elif record.serial > self.record.serial:
            self._show_log(record, self.record.serial)
            self.record = record
            for listener in self.on_record:
                listener(record)
            self._supervisor.notify()

    def _show_log(self, record: JobRecord, after: int) -> None:
        for line in record.log_since(after):
            (self._console.warn if line.is_warning else self._console.info)(line.text)

    async def _check_store(self, watcher: RecordWatcher, is_persistent: bool) -> None:
        """Waits out an outage of the store, up to a limit."""
        policy, console = self.record.policy, self._console
        limit, warn = self._supervisor.options.link_timeout, console.debug
        if not policy.is_fixed:  # Its workers stand still meanwhile.
            limit, warn = policy.join_timeout if is_persistent else limit, console.warn
        # Counted in polls, so that a pause of this process is not held against the store.
        away, has_warned = 0.0, False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (error := watcher.last_error) is None:
                if has_warned:
                    warn("the job's store is back")
                away, has_warned = 0.0, False
                continue
            away += _POLL_SECONDS
            # Redis and etcd come back. A launcher whose port is closed does not.
            if not is_persistent and isinstance(error.__cause__, ConnectionRefusedError):
                return self._cut_off(
                    f"lost the launcher on {urlsplit(self._spec.url).hostname}. {error}"
                    if policy.is_fixed
                    else f"lost the launcher that served the job's store. {error} To outlive it, "
                    "use -rendezvous with redis:// or etcd://"
                )
            if away > limit + RECONNECT_SECONDS:
                return self._cut_off(f"gave up on the job's store after {limit:g}s. {error}")
            if away >= RECONNECT_SECONDS and not has_warned:
                has_warned = True
                warn(f"{error} Waiting up to {limit:g}s for it")

    def _cut_off(self, reason: str) -> None:
        self.is_cut_off = True
        if self.record.outcome is None:
            self._supervisor.abort(reason)
        self._supervisor.notify()
