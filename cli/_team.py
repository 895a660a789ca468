"""The launchers of a job agree when it starts, and on how it ended.

Usually there is one. With -self or -nic there is one for each host: the first host's leads, and
decides from what the others publish.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kungfu.cli._blame import Verdict, blame
from kungfu.cli._board import Board, Record
from kungfu.cli._errors import LaunchError
from kungfu.cli._placement import Site
from kungfu.cli._store_access import StoreClient
from kungfu.cli._supervisor import Supervisor
from kungfu.cluster import Store, lost_reports

# After a rank fails, the others have this long to notice and to say what they saw.
REPORT_GRACE = 2.0
# How long a launcher waits for another's last word.
_ANSWER_TIMEOUT = 3.0
_LEADER = "launchers/leader"


class Roster(NamedTuple):
    addresses: list[str]
    """One for each site."""
    master_port: int


class Team:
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
        self._reader: StoreClient | None = None
        self._board = Board(self.store, key, supervisor)
        self._own_ranks = [rank for site in sites if site.ours for rank in site.ranks]
        layout = [(site.host.name, len(site.ranks)) for site in sites]
        plan = json.dumps([layout, str(self._options.port_range), self._options.strategy])
        self._plan = hashlib.sha256(plan.encode()).hexdigest()[:16]

    async def meet(self, own: Roster) -> Roster:
        """Returns once every host is ready to start."""
        raise NotImplementedError

    async def await_verdict(self) -> Verdict:
        raise NotImplementedError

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


def _key_of(site: Site) -> str:
    return f"launchers/host/{site.host.name}"


def _advice(what: str) -> str:
    return (
        f"Run this command there too, with its own -self or -nic, and check that {what}. "
        "Or leave out -self and -nic, to start every host from here over ssh."
    )


class Leader(Team):
    def __init__(
        self, sites: Sequence[Site], supervisor: Supervisor, connect: Callable[[], StoreClient]
    ) -> None:
        super().__init__(sites, supervisor, connect, _LEADER)
        self._others = {_key_of(site): site for site in sites if not site.ours}
        self._members: dict[str, str] = {}

    async def meet(self, own: Roster) -> Roster:
        if not self._others and not self._options.rendezvous:
            return own
        await self._wait_for_store("the rendezvous store", "Check -rendezvous, and that it is up.")
        await self._board.claim(
            "a job with this id is already running in the rendezvous store. "
            "Give each job its own -job-id",
            plan=self._plan,
        )
        await self.store.call(self._forget_old_reports)
        if not self._others:
            return own
        self._watch(list(self._others))
        await self._supervisor.wait_for_hosts(
            self._take_attendance, _advice("it can reach this host's -port or the -rendezvous")
        )
        addresses = [self._board.records[key]["address"] for key in self._others]
        roster = Roster([*own.addresses, *addresses], own.master_port)
        self._board.publish(roster=roster)
        return roster

    def _forget_old_reports(self, store: Store) -> None:
        if store.persistent:
            keys = [f"lost/{rank}" for rank in range(self._options.size)]
            for key, report in zip(keys, store.get_many(keys), strict=True):
                if report is not None:
                    store.delete(key)

    def _take_attendance(self) -> list[str]:
        """Returns the hosts that are missing, and tells the others."""
        self._members = {
            key: record["owner"]
            for key, record in self._board.records.items()
            if record.get("leader") == self._board.owner
        }
        missing = [site.host.name for key, site in self._others.items() if key not in self._members]
        self._board.publish(members=list(self._members.values()), missing=missing)
        return missing

    async def await_verdict(self) -> Verdict:
        supervisor = self._supervisor

        def all_answered() -> bool:
            return all("result" in record for record in self._check_members())

        await supervisor.wait_unless_aborted(
            lambda: self._failure() is not None or (self._own_workers_ended() and all_answered())
        )
        first_failed = self._failure()
        if first_failed is None:
            return Verdict(0)
        self._board.publish(failing=True)
        results = [await self._own_result()]
        await supervisor.wait_unless_aborted(all_answered, REPORT_GRACE + _ANSWER_TIMEOUT)
        exits, lost = {}, {}
        for record in self._check_members():
            exits.update([record["failure"]] if record.get("failure") else [])
            results += [record["result"]] if "result" in record else []
        for result in results:
            exits.update(result["exits"])
            lost.update(result["lost"])
        hosts = [site.host.name for site in self._sites for _ in site.ranks]
        return blame(first_failed, exits, lost, hosts)

    def _failure(self) -> int | None:
        others = (record["failure"][0] for record in self._check_members() if "failure" in record)
        own = self._own_failure()
        return next(others, None) if own is None else own

    def _check_members(self) -> list[Record]:
        """Returns their records, or raises if one has given up or is gone."""
        for key, owner in self._members.items():
            record, name = self._board.records[key], self._others[key].host.name
            if self._is_gone(key, owner):
                raise LaunchError(f"lost the launcher on {name}: it was killed, or is cut off")
            if "aborted" in record:
                status, message = record["aborted"]
                raise LaunchError(f"{name}: {message}", status)
        return [self._board.records[key] for key in self._members]

    async def leave(self, verdict: Verdict) -> None:
        if self._members:
            # Our record, and perhaps the store itself, must last until the others have read it.
            self._board.publish(verdict=verdict, aborted=self._supervisor.aborted is not None)
            await self._supervisor.wait(
                lambda: all(self._is_gone(*member) for member in self._members.items()),
                _ANSWER_TIMEOUT,
            )
        await super().leave(verdict)


class Follower(Team):
    def __init__(
        self, sites: Sequence[Site], supervisor: Supervisor, connect: Callable[[], StoreClient]
    ) -> None:
        self._site = next(site for site in sites if site.ours)
        super().__init__(sites, supervisor, connect, _key_of(self._site))
        self._first = sites[0].host.name
        self._leader: str | None = None
        """The owner of the leader's record, once the job has started."""

    async def meet(self, own: Roster) -> Roster:
        advice = _advice("this host can reach the first one's -port or the -rendezvous")
        store = "the rendezvous store" if self._options.rendezvous else self._first
        await self._wait_for_store(store, advice)
        await self._board.claim(
            f"another launcher already runs {self._site.host.name}'s part of this job. Give each "
            "host its own -self, and each job its own -port or -job-id",
            address=own.addresses[0],
        )
        self._watch([_LEADER])
        await self._supervisor.wait_for_hosts(self._answer_leader, advice)
        record = self._board.records[_LEADER]
        self._leader = record["owner"]
        return Roster(*record["roster"])

    def _answer_leader(self) -> list[str]:
        """Offers to join the leader's job, and returns the hosts that it still waits for."""
        record = self._board.records[_LEADER]
        if self._board.owner in record.get("members", ()):
            if "roster" in record:
                return []
            if verdict := self._verdict():
                raise LaunchError(verdict.message, verdict.status)
            missing: list[str] = record["missing"]
            self._check_store()
            return missing or [self._first]
        self._check_store()
        if _LEADER in self._board.alive and "verdict" not in record:
            if record.get("plan") != self._plan:
                raise LaunchError(
                    f"the launcher on {self._first} runs another job. Give every host the same "
                    "-np, hosts, -port-range and -strategy, and each job its own -port or -job-id"
                )
            if "roster" in record:
                raise LaunchError("this job is already running. Give each job its own -job-id")
        if record.get("plan") == self._plan:
            self._board.publish(leader=record["owner"])
        return [self._first]

    async def await_verdict(self) -> Verdict:
        def ending() -> bool:
            failing = self._board.records[_LEADER].get("failing") or self._own_failure() is not None
            return bool(self._decided() or failing or self._own_workers_ended())

        await self._supervisor.wait_unless_aborted(ending)
        if self._verdict() is None:
            failed = [worker for worker in self._supervisor.ended if worker.status]
            if failed:
                self._board.publish(failure=(failed[0].rank, failed[0].status))
            result = await self._own_result()
            # A failure that the leader has not heard of can only follow one that it has.
            self._board.publish(result=result)
            await self._supervisor.wait_unless_aborted(self._decided)
        verdict = self._verdict()
        assert verdict is not None
        return verdict

    def _verdict(self) -> Verdict | None:
        record = self._board.records.get(_LEADER, {})
        if "verdict" not in record or self._board.owner not in record.get("members", ()):
            return None
        status, message = record["verdict"]
        return Verdict(status, f"{self._first}: {message}" if record.get("aborted") else message)

    def _decided(self) -> bool:
        if self._verdict() is not None:
            return True
        self._check_store()
        assert self._leader is not None
        if self._is_gone(_LEADER, self._leader):
            raise LaunchError(f"lost the launcher on {self._first}: it was killed, or is cut off")
        return False

    def _check_store(self) -> None:
        if error := self._board.store_error:
            raise LaunchError(f"lost the launcher on {self._first}. {error}")

    async def leave(self, verdict: Verdict) -> None:
        if self._leader is not None and self._verdict() is None:
            self._board.publish(aborted=verdict)
            await self._supervisor.wait(
                lambda: self._verdict() is not None or self._board.store_error, _ANSWER_TIMEOUT
            )
        await super().leave(verdict)
