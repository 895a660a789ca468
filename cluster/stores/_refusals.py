"""Tells a job that is forming that a process with another secret tried to join.

Without this, only the refused side would fail, and the rest would wait out their timeout. Nothing
proves who was refused, so a job that has formed takes no notice.
"""

import hmac
import os
import time

from kungfu.cluster.stores._store import Store
from kungfu.transport.secret import HOW_TO_SHARE

REFUSED = "refused-secret"
REFUSAL = f"The job has not formed, and a process with another secret was refused. {HOW_TO_SHARE}"


def fingerprint(secret: bytes, token: str) -> str:
    """Lets processes compare their secrets through a store that checks none."""
    return hmac.new(secret, f"fingerprint {token}".encode(), "sha256").hexdigest()[:16]


def report_refusal(store: Store) -> None:
    """Says that this process was refused. Our own server says so by itself."""
    store.set(REFUSED, os.urandom(8))


class RefusalMonitor:
    """Watches for refusals. Make it before writing what another side could disagree with."""

    # Seconds for the members to come if an outsider was refused, or else for the other ranks of
    # the refused host to be told.
    grace = 5.0

    def __init__(self, store: Store) -> None:
        self._store = store
        self._old = store.get(REFUSED) if store.persistent else None
        self._first_seen: float | None = None

    def are_fatal(self, *, is_final_check: bool = False) -> bool:
        """Whether a job that still lacks members should give up. Call it often."""
        if self._first_seen is None:
            if self._store.get(REFUSED) in (self._old, None):
                return False
            self._first_seen = time.monotonic()
        return is_final_check or time.monotonic() - self._first_seen >= self.grace
