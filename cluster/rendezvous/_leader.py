"""Rank 0's side of the rendezvous. See _records.py."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from kungfu.cluster._errors import RendezvousError, StoreError
from kungfu.cluster.environment._job import OUR_LAUNCHER
from kungfu.cluster.rendezvous._participant import POLL_INTERVAL, Participant
from kungfu.cluster.rendezvous._records import PING, PONG, ROUND, RankClaim, RendezvousRound
from kungfu.cluster.rendezvous._reports import EXITS
from kungfu.cluster.stores._refusals import REFUSAL, REFUSED, RefusalMonitor
from kungfu.transport.addresses import is_loopback

# How long rank 0 stays after giving up, so that the others learn why before its store is gone.
_LINGER_AFTER_FAILURE = 1.0


class RendezvousLeader(Participant):
    """Opens the round, collects every rank's claim, and publishes the addresses."""

    _round: RendezvousRound | None = None
    _last_ping: bytes | None = None

    def exchange(self, address: str) -> list[str]:
        # Otherwise the ranks are known to share a secret, and whoever is refused is an outsider.
        may_differ = self.generation == 0 and self.job.launcher != OUR_LAUNCHER
        refusals = RefusalMonitor(self.store) if may_differ else None
        opened = self._open_round()
        self._claims: dict[int, RankClaim] = {}
        try:
            self._gather_claims(refusals)
            self._check_loopback(address)
        except StoreError:
            raise
        except RendezvousError as error:
            with suppress(RendezvousError):
                self._publish(replace(opened, failure=(str(error), [*error.ranks], error.lost)))
                self._await_readers(time.monotonic() + _LINGER_AFTER_FAILURE)
            raise
        addresses = [address, *(self._claims[rank].address for rank in range(1, self.job.size))]
        self._publish(replace(opened, addresses=addresses))
        # Once we return, the round may be replaced, and a store that we serve may end with us.
        self._await_readers(None)
        self.store.delete(self.presence_key)
        return addresses

    def withdraw(self) -> None:
        mine = self._round
        if mine is None or mine.failure or self.store.get(ROUND) != mine.encode():
            return
        for key in (PING, PONG, REFUSED, ROUND):
            self.store.delete(key)

    def answer_ping(self, ping: bytes | None) -> None:
        if ping not in (self._last_ping, None):
            self.store.set(PONG, f"{self.token} {os.urandom(8).hex()}".encode())
        self._last_ping = ping

    def _open_round(self) -> RendezvousRound:
        opened = RendezvousRound(
            self.process, self.token, self.generation, self.job.size, self.fingerprint(self.token)
        )
        while True:
            raw, self._last_ping = self.store.get_many([ROUND, PING])
            other = RendezvousRound.decode(raw)
            live = self.is_live(other) if other else False
            if other and live:
                raise self.claimed_twice(other)
            if live is None:
                # Only the grace or the time to answer is left to wait, and both are short.
                self.store.wait({ROUND: raw}, POLL_INTERVAL / 5)
            elif self.store.compare_and_set(ROUND, raw, opened.encode()):
                self._round = opened
                self.committed = True
                return opened

    def _publish(self, updated: RendezvousRound) -> None:
        assert self._round is not None
        if not self.store.compare_and_set(ROUND, self._round.encode(), updated.encode()):
            raise RendezvousError(
                f"A second live job with the id {self.job.job_id!r} took over the rendezvous, or "
                "its keys were deleted. Give each job its own KUNGFU_JOB_ID."
            )
        self._round = updated

    def _gather_claims(self, refusals: RefusalMonitor | None) -> None:
        everyone = range(1, self.job.size)
        known: dict[str, bytes | None] = {}
        exits = None
        came: set[int] = set()

        def note(rank: int, raw: bytes | None) -> None:
            known[RankClaim.key(rank)] = raw
            claim = RankClaim.decode(raw)
            if claim and claim.round == self.token and not self.has_left(claim):
                self._claims[rank] = claim
                came.add(rank)
            else:
                self._claims.pop(rank, None)

        while True:
            if len(self._claims) == len(everyone):
                # A rank may have given up, or been restarted, since it wrote its claim.
                values = self.store.get_many([RankClaim.key(rank) for rank in everyone])
                for rank, raw in zip(everyone, values, strict=True):
                    note(rank, raw)
            empty = {RankClaim.key(rank): rank for rank in everyone if rank not in self._claims}
            if not empty:
                return
            if exited := self.exited(exits):
                raise self.ended_early(exited)
            if refusals and refusals.are_fatal(is_final_check=not self.timer.time_left):
                raise RendezvousError(REFUSAL, empty.values())
            self.timer.check(lambda: set(everyone) - came or set(everyone) - set(self._claims))
            changed = self._wait({key: known.get(key) for key in empty} | {EXITS: exits})
            exits = changed.pop(EXITS, exits)
            for key, raw in changed.items():
                note(empty[key], raw)

    def _await_readers(self, deadline: float | None) -> None:
        """Waits for every claim to change, which its rank does on reading the round."""
        unread = dict(self._claims)
        while unread and (deadline is None or time.monotonic() < deadline):
            known = {RankClaim.key(rank): claim.encode() for rank, claim in unread.items()}
            changed = self._wait(known)
            unread = {rank: unread[rank] for rank in unread if RankClaim.key(rank) not in changed}
            if changed or deadline is not None:
                continue
            exited = self.exited(self.store.get(EXITS))
            dead = [rank for rank in unread if rank in exited or self.has_left(unread[rank])]
            # One that read the round just before it ended has joined after all.
            dead = [r for r in dead if self.store.get(RankClaim.key(r)) == known[RankClaim.key(r)]]
            if dead:
                raise self.ended_early(dead)
            self.timer.check(unread.keys)

    def _wait(self, known: Mapping[str, bytes | None]) -> dict[str, bytes | None]:
        timeout = min(POLL_INTERVAL, self.timer.time_left or POLL_INTERVAL)
        changed = self.store.wait({**known, PING: self._last_ping}, timeout)
        self.answer_ping(changed.pop(PING, self._last_ping))
        return changed

    def _check_loopback(self, address: str) -> None:
        """Raises if a rank listens on loopback, and the job spans several networks."""
        mine = RankClaim(self.process, "", 0, "", address, is_loopback(self.job.host))
        claims = sorted(({0: mine} | self._claims).items())
        networks = {claim.process.network: rank for rank, claim in claims if claim.process.network}
        for rank, claim in claims:
            if claim.on_loopback and claim.process.network and len(networks) > 1:
                other = next(r for name, r in networks.items() if name != claim.process.network)
                raise RendezvousError(
                    f"rank {rank} listens on the loopback address {claim.address}, which rank "
                    f"{other} on another host cannot reach. Set KUNGFU_HOST to an address that "
                    "the other hosts reach, or KUNGFU_NIC to its interface.",
                    [rank],
                )
