"""Rank 0's side of the meeting. See _records.py."""

import os
import time
from contextlib import suppress
from dataclasses import replace

from kungfu.cluster._errors import RendezvousError, StoreError
from kungfu.cluster.environment._job import OUR_LAUNCHER
from kungfu.cluster.rendezvous._participant import TICK, Participant
from kungfu.cluster.rendezvous._records import (
    ANSWER,
    KNOCK,
    ROUND,
    RankClaim,
    RendezvousRound,
    arrival_key,
    seat_key,
)
from kungfu.cluster.rendezvous._reports import EXITS
from kungfu.cluster.stores._refusals import REFUSAL, REFUSED, RefusalMonitor
from kungfu.transport.addresses import is_loopback

# How long rank 0 stays after giving up, so that the others learn why before its store is gone.
_FAREWELL = 1.0


class RendezvousLeader(Participant):
    _round: RendezvousRound | None = None
    _last_knock: bytes | None = None

    def meet(self, address: str) -> list[str]:
        # Otherwise the ranks are known to share a secret, and whoever is refused is a stranger.
        may_differ = self.generation == 0 and self.job.launcher != OUR_LAUNCHER
        refusals = RefusalMonitor(self.store) if may_differ else None
        opened = self._open_round()
        self._seats: dict[int, RankClaim] = {}
        try:
            self._gather_seats(refusals)
            seats = [self._seats[rank] for rank in range(1, self.job.size)]
            self._check_loopback(address)
        except StoreError:
            raise
        except RendezvousError as error:
            with suppress(RendezvousError):
                self._publish(replace(opened, failure=(str(error), [*error.ranks], error.lost)))
                self._await_readers(time.monotonic() + _FAREWELL)
            raise
        addresses = [address, *(seat.address for seat in seats)]
        self._publish(replace(opened, addresses=addresses))
        # Once we return, the round may be replaced, and a store that we serve may end with us.
        self._await_readers(None)
        self.store.delete(arrival_key(0))
        return addresses

    def withdraw(self) -> None:
        mine = self._round
        if mine is None or mine.failure or self.store.get(ROUND) != mine.encode():
            return
        for key in (KNOCK, ANSWER, REFUSED, ROUND):
            self.store.delete(key)

    def answer(self, knock: bytes | None) -> None:
        if knock not in (self._last_knock, None):
            self.store.set(ANSWER, f"{self.token} {os.urandom(8).hex()}".encode())
        self._last_knock = knock

    def _open_round(self) -> RendezvousRound:
        fingerprint = self.fingerprint(self.token)
        opened = RendezvousRound(
            self.process, self.token, self.generation, self.job.size, fingerprint
        )
        while True:
            raw, self._last_knock = self.store.get_many([ROUND, KNOCK])
            rival = RendezvousRound.decode(raw)
            live = self.is_live(rival) if rival else False
            if rival and live:
                raise self.claimed_twice(rival)
            if live is None:
                # Only the grace or the time to answer is left to wait, and both are short.
                self.store.wait({ROUND: raw}, TICK / 5)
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

    def _gather_seats(self, refusals: RefusalMonitor | None) -> None:
        everyone = range(1, self.job.size)
        known: dict[str, bytes | None] = {}
        exits = None
        came: set[int] = set()

        def note(rank: int, raw: bytes | None) -> None:
            known[seat_key(rank)] = raw
            seat = RankClaim.decode(raw)
            if seat and seat.round == self.token and not self.has_left(seat):
                self._seats[rank] = seat
                came.add(rank)
            else:
                self._seats.pop(rank, None)

        while True:
            if len(self._seats) == len(everyone):
                # A rank may have given up, or been restarted, since it sat down.
                values = self.store.get_many([seat_key(rank) for rank in everyone])
                for rank, raw in zip(everyone, values, strict=True):
                    note(rank, raw)
            empty = {seat_key(rank): rank for rank in everyone if rank not in self._seats}
            if not empty:
                return
            if exited := self.exited(exits):
                raise self.ended_early(exited)
            if refusals and refusals.are_fatal(is_last_look=not self.patience.left):
                raise RendezvousError(REFUSAL, empty.values())
            self.patience.check(lambda: set(everyone) - came or set(everyone) - set(self._seats))
            changed = self._wait({key: known.get(key) for key in empty} | {EXITS: exits})
            exits = changed.pop(EXITS, exits)
            for key, raw in changed.items():
                note(empty[key], raw)

    def _await_readers(self, deadline: float | None) -> None:
        """Waits for every seat to change, which its rank does on reading the round."""
        unread = dict(self._seats)
        while unread and (deadline is None or time.monotonic() < deadline):
            changed = self._wait({seat_key(rank): seat.encode() for rank, seat in unread.items()})
            unread = {rank: seat for rank, seat in unread.items() if seat_key(rank) not in changed}
            if changed or deadline is not None:
                continue
            exited = self.exited(self.store.get(EXITS))
            dead = [rank for rank, seat in unread.items() if rank in exited or self.has_left(seat)]
            # One that read the round just before it ended has joined after all.
            dead = [r for r in dead if self.store.get(seat_key(r)) == unread[r].encode()]
            if dead:
                raise self.ended_early(dead)
            self.patience.check(unread.keys)

    def _wait(self, known: dict[str, bytes | None]) -> dict[str, bytes | None]:
        timeout = min(TICK, self.patience.left or TICK)
        changed = self.store.wait(known | {KNOCK: self._last_knock}, timeout)
        self.answer(changed.pop(KNOCK, self._last_knock))
        return changed

    def _check_loopback(self, address: str) -> None:
        mine = RankClaim(
            self.process, self.token, 0, self.token, address, is_loopback(self.job.host)
        )
        seats = sorted(({0: mine} | self._seats).items())
        networks = {seat.process.network: rank for rank, seat in seats if seat.process.network}
        for rank, seat in seats:
            if seat.on_loopback and seat.process.network and len(networks) > 1:
                other = next(r for name, r in networks.items() if name != seat.process.network)
                raise RendezvousError(
                    f"rank {rank} listens on the loopback address {seat.address}, which rank "
                    f"{other} on another host cannot reach. Set KUNGFU_HOST to an address that "
                    "the other hosts reach, or KUNGFU_NIC to its interface.",
                    [rank],
                )
