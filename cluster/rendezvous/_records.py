"""What ranks keep in the store while they meet, as JSON.

Rank 0 opens a *round* under a fresh token. Every other rank takes its *seat* by quoting that
token, and rank 0 then adds the addresses to the round. A dead job's seats quote a dead round,
and a dead round was complete before our seat was in it, so neither can be taken for ours.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from kungfu.cluster.hosts._process import ProcessIdentity

ROUND = "round"
# Whoever doubts that rank 0 still runs writes to KNOCK, and rank 0 then changes ANSWER.
KNOCK = "knock"
ANSWER = "answer"


def seat_key(rank: int) -> str:
    return f"seat/{rank}"


def arrival_key(rank: int) -> str:
    return f"arrival/{rank}"


@dataclass(frozen=True)
class ProcessRecord:
    process: ProcessIdentity

    def encode(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, raw: bytes | None) -> Self | None:
        """None for an absent key, and for one that this version did not write."""
        try:
            fields: dict[str, Any] = json.loads(raw or b"")
            return cls(**{**fields, "process": ProcessIdentity(*fields["process"])})
        except (ValueError, TypeError, KeyError, RecursionError):
            return None


@dataclass(frozen=True)
class RendezvousRound(ProcessRecord):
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
    token: str
    generation: int
    round: str
    address: str
    on_loopback: bool
    has_addresses: bool = False


@dataclass(frozen=True)
class RankPresence(ProcessRecord):
    """Serves only to say who is missing while rank 0, which knows best, may be missing too."""

    gave_up_at: float | None = None
