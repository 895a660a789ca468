"""The launcher's line to the membership record: the newest record in, events out in order."""

import asyncio
import contextlib
import errno
import os
from collections import deque
from collections.abc import Callable

from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.store._client import StoreClient
from kungfu.cluster import StoreError
from kungfu.cluster.membership import Event, JobRecord, RecordStore, RecordWatcher, RefusedError
from kungfu.cluster.stores import Store

_TURN = 0.25
_ROUTINE_NEWS = ("version ", "starting worker", "asked for", "reloading")


class Link:
    def __init__(
        self,
        supervisor: Supervisor,
        client: StoreClient,
        watched: Store,
        agent: str,
        record: JobRecord,
        told: int,
    ) -> None:
        """`told` is the serial of the last change whose news is not to be shown."""
        self.agent = agent
        self.record = record
        self.on_record: list[Callable[[JobRecord], None]] = []
        self.is_cut_off = False
        self._supervisor = supervisor
        self._client = client
        self._is_persistent = watched.persistent
        self._unsent: deque[tuple[Event, ...]] = deque()
        self._tell(record.news_since(told))
        self._loop = asyncio.get_running_loop()
        self._watch = RecordWatcher(watched, self.adopt_from_thread, agent=agent)
        self._tasks = [supervisor.spawn(self._deliver()), supervisor.spawn(self._mind_the_store())]

    @property
    def is_settled(self) -> bool:
        """Whether `record` reflects all that was sent."""
        return not self._unsent

    @property
    def other_agents(self) -> list[str]:
        return [agent for agent in self.record.agents if agent != self.agent]

    def send(self, *events: Event) -> None:
        """They take effect together, however long the store is away."""
        self._unsent.append(events)
        self._supervisor.notify()

    def adopt_from_thread(self, record: JobRecord) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._adopt, record)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._watch.close()

    async def _deliver(self) -> None:
        while True:
            await self._supervisor.wait(lambda: self._unsent)
            try:
                self._adopt(await self._client.submit(self._apply_first))
            except RefusedError as error:
                self._supervisor.console.warn(str(error))
            except StoreError:
                await asyncio.sleep(_TURN)
                continue
            self._unsent.popleft()
            self._supervisor.notify()

    def _apply_first(self, store: Store) -> JobRecord:
        registry = RecordStore(store)
        current = registry.read()
        if current is not None and current.token != self.record.token:
            return current
        return registry.apply(*self._unsent[0])

    def _adopt(self, record: JobRecord) -> None:
        if record.token != self.record.token:
            if self.record.outcome is None:
                self._cut_off("the job has ended, and another has taken its -job-id")
        elif record.serial > self.record.serial:
            self._tell(record.news_since(self.record.serial))
            self.record = record
            for listener in self.on_record:
                listener(record)
            self._supervisor.notify()

    def _tell(self, news: list[str]) -> None:
        console = self._supervisor.console
        for text in news:
            (console.info if text.startswith(_ROUTINE_NEWS) else console.warn)(text)

    async def _mind_the_store(self) -> None:
        """Redis and etcd come back. A launcher whose port is closed does not."""
        policy, options = self.record.policy, self._supervisor.options
        limit = policy.join_timeout if self._is_persistent else options.link_timeout
        # Counted in turns, so that a pause of this process is not held against the store.
        away, has_warned = 0.0, False
        while True:
            await asyncio.sleep(_TURN)
            if (error := self._watch.last_error) is None:
                if has_warned:
                    self._supervisor.console.warn("the job's store is back")
                away, has_warned = 0.0, False
                continue
            away += _TURN
            if not self._is_persistent and os.strerror(errno.ECONNREFUSED) in str(error):
                return self._cut_off(
                    f"lost the launcher that served the job's store. {error} To outlive it, "
                    "use -rendezvous with redis:// or etcd://"
                )
            if away > limit:
                return self._cut_off(f"gave up on the job's store after {limit:g}s. {error}")
            if away >= 1 and not has_warned:
                has_warned = True
                self._supervisor.console.warn(f"{error} Waiting up to {limit:g}s for it")

    def _cut_off(self, reason: str) -> None:
        self.is_cut_off = True
        if self.record.outcome is None:
            self._supervisor.abort(Verdict(1, reason))
        self._supervisor.notify()
