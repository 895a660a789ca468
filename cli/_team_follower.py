"""The launcher of any host but the first: it reports to the leader, and takes its verdict."""

from collections.abc import Callable, Sequence

from kungfu.cli._errors import LaunchError
from kungfu.cli._team import ANSWER_TIMEOUT, LEADER_KEY, Roster, Team, advise, key_of
from kungfu.cli.hosts._placement import Site
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.store._client import StoreClient
from kungfu.cluster.stores import fingerprint, report_refusal
from kungfu.transport.secret import HOW_TO_SHARE


class Follower(Team):
    def __init__(
        self, sites: Sequence[Site], supervisor: Supervisor, connect: Callable[[], StoreClient]
    ) -> None:
        self._site = next(site for site in sites if site.ours)
        super().__init__(sites, supervisor, connect, key_of(self._site))
        self._first = sites[0].host.name
        self._leader: str | None = None
        """The owner of the leader's record, once the job has started."""

    async def _meet(self, own: Roster) -> Roster:
        advice = advise("this host can reach the first one's -port or the -rendezvous")
        store = "the rendezvous store" if self._options.rendezvous else self._first
        await self._wait_for_store(store, advice)
        await self._board.claim(
            f"another launcher already runs {self._site.host.name}'s part of this job. Give each "
            "host its own -self, and each job its own -port or -job-id",
            address=own.addresses[0],
        )
        self._watch([LEADER_KEY])
        await self._supervisor.wait_for_hosts(self._answer_leader, advice)
        record = self._board.records[LEADER_KEY]
        self._leader = record["owner"]
        return Roster(*record["roster"])

    def _answer_leader(self) -> list[str]:
        """Offers to join the leader's job, and returns the hosts that it still waits for."""
        record = self._board.records[LEADER_KEY]
        if self._board.owner in record.get("members", ()):
            if "roster" in record:
                return []
            if verdict := self._verdict():
                raise LaunchError(verdict.message, verdict.status)
            missing: list[str] = record["missing"]
            self._check_store()
            return missing or [self._first]
        self._check_store()
        expected = fingerprint(self.store.secret, record.get("owner", ""))
        has_our_secret = record.get("fingerprint") == expected
        if LEADER_KEY in self._board.alive and "verdict" not in record:
            if record.get("plan") != self._plan:
                raise LaunchError(
                    f"the launcher on {self._first} runs another job. Give every host the same "
                    "-np, hosts, -port-range, -strategy and -auto-recover, and each job its own "
                    "-port or -job-id"
                )
            if not has_our_secret:
                self.store.submit(report_refusal)
                raise LaunchError(f"{self._first} has another secret. {HOW_TO_SHARE}")
            if "roster" in record:
                raise LaunchError("this job is already running. Give each job its own -job-id")
        if has_our_secret and record.get("plan") == self._plan:
            self._board.publish(leader=record["owner"])
        return [self._first]

    async def await_verdict(self) -> Verdict:
        def ending() -> bool:
            failing = (
                self._board.records[LEADER_KEY].get("failing") or self._own_failure() is not None
            )
            return bool(self._decided() or failing or self._own_workers_ended())

        await self._supervisor.wait_unless_aborted(ending)
        if self._verdict() is None:
            failed = [worker for worker in self._supervisor.ended if worker.status]
            if failed:
                self._board.publish(failure=(failed[0].rank, failed[0].status))
            self._board.publish(result=await self._own_result())
            await self._supervisor.wait_unless_aborted(self._decided)
        verdict = self._verdict()
        assert verdict is not None
        return verdict

    def _verdict(self) -> Verdict | None:
        record = self._board.records.get(LEADER_KEY, {})
        if "verdict" not in record or self._board.owner not in record.get("members", ()):
            return None
        verdict = Verdict(*record["verdict"])
        if record.get("aborted"):
            return Verdict(verdict.status, f"{self._first}: {verdict.message}")
        return verdict

    def _decided(self) -> bool:
        if self._verdict() is not None:
            return True
        self._check_store()
        assert self._leader is not None
        if self._is_gone(LEADER_KEY, self._leader):
            raise LaunchError(f"lost the launcher on {self._first}: it was killed, or is cut off")
        return False

    def _check_store(self) -> None:
        if error := self._board.store_error:
            raise LaunchError(f"lost the launcher on {self._first}. {error}")

    async def leave(self, verdict: Verdict) -> None:
        if self._leader is not None and self._verdict() is None:
            self._board.publish(aborted=verdict)
            await self._supervisor.wait(
                lambda: self._verdict() is not None or self._board.store_error, ANSWER_TIMEOUT
            )
        await super().leave(verdict)
