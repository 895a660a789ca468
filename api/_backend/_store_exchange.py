"""How a group's ranks find each other through PyTorch's store.

PyTorch gives a group the same keys after `destroy_process_group` or a restart by torchrun, so any
key may hold an earlier group's value. No value counts unless it echoes its reader's random nonce:

1. Rank 0 sets `challenge` to its nonce.
2. Every other rank sets its `answer` to that nonce, its own nonce and its value.
3. Rank 0 sets `result` to everyone's nonces and values.
"""

import json
import logging
import secrets
import time
from typing import Any

from kungfu.cluster import StoreError
from kungfu.collective import CollectiveTimeoutError
from kungfu.native.formatting import name_ranks
from kungfu.transport.timers import StallTimer

logger = logging.getLogger("kungfu")

_LONGEST_PAUSE = 0.2
_WAITED = (
    "waited {:.0f} s for {} to join a process group. Every rank must make the same "
    "init_process_group and new_group calls, in the same order."
)


class StoreExchange:
    """Swaps values by polling, since the store's waits ignore Ctrl-C and cannot see a change."""

    def __init__(self, store: Any, rank: int, size: int, timer: StallTimer) -> None:
        self._store, self._rank, self._size, self._timer = store, rank, size, timer

    def share(self, topic: str, value: Any) -> list[Any]:
        """Gives every rank each rank's value."""
        if self._size == 1:
            return [value]
        try:
            role = self._lead if self._rank == 0 else self._follow
            return role(f"kungfu/{topic}", secrets.token_hex(8), value)
        except CollectiveTimeoutError:
            raise
        except RuntimeError as error:
            raise StoreError(
                f"rank {self._rank} lost PyTorch's store while the group formed. If rank 0 serves "
                f"it, that rank has ended. {error}"
            ) from error

    def _lead(self, topic: str, nonce: str, value: Any) -> list[Any]:
        self._set(f"{topic}/challenge", nonce)
        nonces, values = [nonce], [value]
        for rank in range(1, self._size):
            while (answer := self._answer(topic, rank, nonce)) is None:
                self._pause(topic, nonce)
            nonces.append(answer[1])
            values.append(answer[2])
        self._set(f"{topic}/result", [nonces, values])
        return values

    def _follow(self, topic: str, nonce: str, value: Any) -> list[Any]:
        answered = None
        while True:
            if (challenge := self._get(f"{topic}/challenge")) != answered:
                self._set(f"{topic}/answer/{self._rank}", [answered := challenge, nonce, value])
            nonces, values = self._get(f"{topic}/result") or ([], [])
            if nonce in nonces:
                return list(values)
            # A challenge that already has its result is an earlier group's.
            self._pause(topic, None if challenge in nonces else challenge)

    def _answer(self, topic: str, rank: int, challenge: str) -> Any:
        answer = self._get(f"{topic}/answer/{rank}")
        return answer if answer is not None and answer[0] == challenge else None

    def _absent(self, topic: str, challenge: str | None) -> list[int]:
        if challenge is None:
            return [0]
        others = range(1, self._size)
        return [rank for rank in others if not self._answer(topic, rank, challenge)] or [0]

    def _pause(self, topic: str, challenge: str | None) -> None:
        """Sleeps between two polls, after a warning or a timeout if one is due."""
        if seconds := self._timer.take_warning():
            text = _WAITED.format(seconds, name_ranks(self._absent(topic, challenge)))
            logger.warning("rank %d has %s", self._rank, text)
        elif not self._timer.time_left:
            absent = self._absent(topic, challenge)
            text = _WAITED.format(self._timer.timeout, name_ranks(absent))
            raise CollectiveTimeoutError(f"rank {self._rank} gave up, having {text}", absent)
        time.sleep(min(0.001 + self._timer.waited / 16, _LONGEST_PAUSE))

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _set(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))
