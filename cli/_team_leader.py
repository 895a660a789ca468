"""The only launcher of a job, or the first host's: it takes attendance and judges."""

from collections.abc import Callable, Sequence

from kungfu.cli._board import Record
from kungfu.cli._errors import LaunchError
from kungfu.cli._team import ANSWER_TIMEOUT, LEADER_KEY, REPORT_GRACE, Roster, Team, advise, key_of
from kungfu.cli.hosts._placement import Site
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict, blame
from kungfu.cli.store._client import StoreClient
from kungfu.cluster.stores import Store, fingerprint


class Leader(Team):
    def __init__(
        self, sites: Sequence[Site], supervisor: Supervisor, connect: Callable[[], StoreClient]
    ) -> None:
        super().__init__(sites, supervisor, connect, LEADER_KEY)
        self._others = {key_of(site): site for site in sites if not site.ours}
        self._members: dict[str, str] = {}
        self._stall = ""

    def report_stall(self, message: str) -> None:
        self._stall = message
        self._supervisor.notify()

    async def _meet(self, own: Roster) -> Roster:
        if not self._others and not self._options.rendezvous:
            return own
        await self._wait_for_store("the rendezvous store", "Check -rendezvous, and that it is up.")
        await self._board.claim(
            "a job with this id is already running in the rendezvous store. "
            "Give each job its own -job-id",
            plan=self._plan,
            fingerprint=fingerprint(self.store.secret, self._board.owner),
        )
        await self.store.call(self._forget_old_reports)
        if not self._others:
            return own
        self._watch(list(self._others))
        await self._supervisor.wait_for_hosts(
            self._take_attendance, advise("it can reach this host's -port or the -rendezvous")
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

        def ending() -> bool:
            finished = self._own_workers_ended() and all_answered()
            return finished or self._failure() is not None or bool(self._stall)

        await supervisor.wait_unless_aborted(ending)
        first_failed = self._failure()
        if first_failed is None:
            return Verdict(1, self._stall) if self._stall else Verdict(0)
        self._board.publish(failing=True)
        results = [await self._own_result()]
        await supervisor.wait_unless_aborted(all_answered, REPORT_GRACE + ANSWER_TIMEOUT)
        exits: dict[int, int] = {}
        lost: dict[int, list[int]] = {}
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
                status, message, *_ = record["aborted"]
                raise LaunchError(f"{name}: {message}", status)
        return [self._board.records[key] for key in self._members]

    async def leave(self, verdict: Verdict) -> None:
        if self._members:
            # Our record, and perhaps the store itself, must last until the others have read it.
            self._board.publish(verdict=verdict, aborted=verdict == self._supervisor.aborted)
            await self._supervisor.wait(
                lambda: all(self._is_gone(*member) for member in self._members.items()),
                ANSWER_TIMEOUT,
            )
        await super().leave(verdict)
