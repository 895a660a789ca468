"""What ranks keep in the store while they meet, as JSON.

Rank 0 opens a *round* under a fresh token. Every other rank writes a *claim* to its rank that
quotes this token, and rank 0 then adds the addresses to the round. A dead job's claims quote a
dead round, and a dead round was complete before our claim was in it, so neither can pass for ours.
"""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from kungfu.cluster.hosts._process import ProcessIdentity

# Keys keep their spelling in all releases, so that mixed ranks meet and their routers can object.
ROUND = "round"
# Whoever doubts that rank 0 still runs writes to PING, and rank 0 then changes PONG.
PING = "knock"
PONG = "answer"


@dataclass(frozen=True)
class ProcessRecord:
    """A value in the store that names the process which wrote it."""

    process: ProcessIdentity
    # For a kind of record that each rank has one of.
    key_prefix: ClassVar[str]

    @classmethod
    def key(cls, rank: int) -> str:
        return f"{cls.key_prefix}/{rank}"

    def encode(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, raw: bytes | None) -> Self | None:
        """The record, or None for an absent key and for one that this version did not write."""
        try:
            fields: dict[str, Any] = json.loads(raw or b"")
            return cls(**{**fields, "process": ProcessIdentity(*fields["process"])})
        except (ValueError, TypeError, KeyError, RecursionError):
            return None


@dataclass(frozen=True)
class RendezvousRound(ProcessRecord):
    """Rank 0's record: open at first, then with every rank's address or with a failure."""

    token: str
    generation: int
    size: int
    # That of the secret, then a space and the launcher's name for the run.
    fingerprint: str
    addresses: list[str] = field(default_factory=list)
    # The arguments of the RendezvousError with which rank 0 gave up.
    failure: tuple[str, list[int], bool] | None = None

    @property
    def is_open(self) -> bool:
        return not self.addresses and not self.failure


@dataclass(frozen=True)
class RankClaim(ProcessRecord):
    """Another rank's record: its address, for the round whose token is `round`."""

    key_prefix = "seat"
    token: str
    generation: int
    round: str
    address: str
    on_loopback: bool
    has_addresses: bool = False


@dataclass(frozen=True)
class RankPresence(ProcessRecord):
    """Says that a rank has started, so that others can name the missing even without rank 0."""

    key_prefix = "arrival"
    gave_up_at: float | None = None
