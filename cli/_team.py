"""The launchers of a job agree when it starts, and on how it ended.

Usually there is one. With -self or -nic there is one for each host: the first host's leads, and
decides from what the others publish.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kungfu.cli._board import Board
from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts._placement import Site
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.store._client import StoreClient
from kungfu.cluster.rendezvous import lost_reports
from kungfu.cluster.stores import RefusalMonitor

# After a rank fails, the others have this long to notice and to say what they saw.
REPORT_GRACE = 2.0
# How long a launcher waits for another's last word.
ANSWER_TIMEOUT = 3.0
LEADER_KEY = "launchers/leader"


class Roster(NamedTuple):
    addresses: list[str]
    """One for each site."""
    master_port: int


class Team(ABC):
    """What the leader and the followers share."""

    def __init__(
        self,
        sites: Sequence[Site],
        supervisor: Supervisor,
        connect: Callable[[], StoreClient],
        key: str,
    ) -> None:
        self.store = connect()
        self._sites = sites
        self._supervisor = supervisor
        self._options = supervisor.options
        self._connect = connect
        self._secrets_may_differ = False
        self._reader: StoreClient | None = None
        self._board = Board(self.store, key, supervisor)
        self._own_ranks = [rank for site in sites if site.ours for rank in site.ranks]
        layout = [(site.host.name, len(site.ranks)) for site in sites]
        options = self._options
        plan = json.dumps([layout, str(options.port_range), options.strategy, options.auto_recover])
        self._plan = hashlib.sha256(plan.encode()).hexdigest()[:16]

    async def meet(self, own: Roster, *, is_first_start: bool) -> Roster:
        """Returns once every host is ready to start."""
        # At a restart the secrets are known to agree, and whoever is refused is a stranger.
        self._secrets_may_differ = is_first_start and not all(site.ours for site in self._sites)
        try:
            return await self._meet(own)
        finally:
            self._secrets_may_differ = False

    @abstractmethod
    async def _meet(self, own: Roster) -> Roster: ...

    @abstractmethod
    async def await_verdict(self) -> Verdict:
        """Returns once the job has succeeded or failed, with the same answer on every host."""

    async def leave(self, verdict: Verdict) -> None:
        await self._board.close()
        for client in (self.store, self._reader):
            if client is not None:
                client.close()

    def _watch(self, keys: Sequence[str]) -> None:
        self._reader = self._connect()
        self._board.watch(self._reader, keys)

    async def _wait_for_store(self, name: str, advice: str) -> None:
        def missing() -> list[str]:
            cause = f" ({self.store.last_error})" if self.store.last_error else ""
            return [] if self.store.connected.done() else [name + cause]

        await self._supervisor.wait_for_hosts(missing, advice)
        if error := self.store.connected.exception():
            raise LaunchError(str(error)) from error
        refusals = await self.store.call(RefusalMonitor)
        self.store.abort_on_refusal(refusals, lambda: self._secrets_may_differ)

    def _own_failure(self) -> int | None:
        return next((worker.rank for worker in self._supervisor.ended if worker.status), None)

    def _own_workers_ended(self) -> bool:
        return len(self._supervisor.ended) == len(self._own_ranks)

    async def _own_result(self) -> dict[str, Any]:
        """Gives our workers their time to report a failure, then stops them."""
        supervisor = self._supervisor
        await supervisor.wait_unless_aborted(self._own_workers_ended, REPORT_GRACE)
        exits = [(worker.rank, worker.status) for worker in supervisor.ended]
        lost = None
        if any(status for _, status in exits):
            lost = await self.store.attempt(lost_reports, 1.0)
        supervisor.begin_stopping()
        return {"exits": exits, "lost": [(r, (lost or {}).get(r, ())) for r, _ in exits]}

    def _is_gone(self, key: str, owner: str) -> bool:
        replaced = self._board.records[key].get("owner") != owner
        return replaced or self._board.silence[key] > self._options.link_timeout + 1


def key_of(site: Site) -> str:
    return f"launchers/host/{site.host.name}"


def advise(what: str) -> str:
    return (
        f"Run this command there too, with its own -self or -nic, and check that {what}, "
        "and that the secret is the same. Or leave out -self and -nic, to start every host from "
        "here over ssh."
    )
