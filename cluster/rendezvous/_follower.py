"""The other ranks' side of the rendezvous. See _records.py."""

from contextlib import suppress
from dataclasses import replace

from kungfu.cluster._errors import RendezvousError, StoreError
from kungfu.cluster.rendezvous._participant import POLL_INTERVAL, Participant
from kungfu.cluster.rendezvous._records import ROUND, RankClaim, RendezvousRound
from kungfu.cluster.rendezvous._reports import EXITS
from kungfu.cluster.stores._refusals import report_refusal
from kungfu.transport.addresses import is_loopback
from kungfu.transport.secret import HOW_TO_SHARE


class RendezvousFollower(Participant):
    """Claims its rank in rank 0's round, and waits for the addresses."""

    _claim: RankClaim | None = None
    # The token of the last round that we saw open, whether or not it had room for us.
    _awaited = ""

    def exchange(self, address: str) -> list[str]:
        rank = self.job.rank
        while True:
            # Exits first: a rank that joined and then exited must not hide the complete round.
            exits, raw_round = self.store.get_many([EXITS, ROUND])
            current = RendezvousRound.decode(raw_round)
            if current and current.is_open:
                self._awaited = current.token
            if current and current.failure and current.token == self._awaited:
                raise RendezvousError(*current.failure)
            if current and self._claim and self._claim.round == current.token:
                if current.addresses and current.addresses[rank] == address:
                    self._confirm(self._claim)
                    return current.addresses
            if exited := self.exited(exits):
                raise self.ended_early(exited)
            if current and not current.failure and not self._claim_rank(current, address):
                continue
            self.timer.check(lambda: self.not_arrived() or [0])
            self.store.wait(
                {EXITS: exits, ROUND: raw_round}, min(POLL_INTERVAL, self.timer.time_left)
            )

    def withdraw(self) -> None:
        key = RankClaim.key(self.job.rank)
        if self._claim and self.store.get(key) == self._claim.encode():
            self.store.delete(key)

    def _claim_rank(self, current: RendezvousRound, address: str) -> bool:
        """Claims our rank if the round has room. False: another write came first, so retry."""
        if self.has_left(current):
            return True
        if current.size != self.job.size or current.fingerprint != self.fingerprint(current.token):
            if self.is_live(current):
                raise self._refuse(current)
            return True
        key = RankClaim.key(self.job.rank)
        raw = self.store.get(key)
        holder = RankClaim.decode(raw)
        if holder and holder.round == current.token:
            if holder.token == self.token:
                return True
            if not self.has_left(holder):
                if self.is_live(current):
                    raise self.claimed_twice(holder)
                return True
        if not current.is_open:
            # The session before ours. Rank 0 opens a new round when it has left that one too.
            return True
        on_loopback = is_loopback(self.job.host)
        claim = RankClaim(
            self.process, self.token, self.generation, current.token, address, on_loopback
        )
        if not self.store.compare_and_set(key, raw, claim.encode()):
            return False
        self._claim = claim
        self.committed = True
        return True

    def _confirm(self, claim: RankClaim) -> None:
        self.store.delete(self.presence_key)
        self._claim = replace(claim, has_addresses=True)
        # Rank 0 may act on this, and end its store, before the reply reaches us.
        with suppress(StoreError):
            self.store.set(RankClaim.key(self.job.rank), self._claim.encode())

    def _refuse(self, current: RendezvousRound) -> RendezvousError:
        job = self.job
        if current.size != job.size:
            difference = f"{current.size} ranks, while rank {job.rank} expects {job.size}"
        elif current.fingerprint.partition(" ")[2] != job.launch:
            difference = f"another launcher than rank {job.rank}"
        else:
            report_refusal(self.store)
            return RendezvousError(
                f"rank 0 of job {job.job_id!r}, {current.process}, has another secret than rank "
                f"{job.rank}. {HOW_TO_SHARE} Each job needs its own KUNGFU_JOB_ID."
            )
        return RendezvousError(
            f"A second live job has the id {job.job_id!r}: its rank 0, {current.process}, has "
            f"{difference}. Give each job its own KUNGFU_JOB_ID, and all its ranks the same size."
        )
