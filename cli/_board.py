"""How separately started launchers talk: each keeps one record in the store, and reads others.

A record has a single writer, a random `owner`, and a `beat` that rises every second. Only a
record that is seen to change is known to be alive, so those of dead jobs do no harm.
"""

import asyncio
import errno
import json
import os
from collections.abc import Sequence
from typing import Any

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.store._client import StoreClient
from kungfu.cluster import StoreError
from kungfu.cluster.stores import Store

Record = dict[str, Any]

_BEAT = 1.0
_PROOF_OF_DEATH = 3.5 * _BEAT


def _decode(raw: bytes | None) -> Record:
    try:
        record = json.loads(raw or b"{}")
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


class Board:
    def __init__(self, writer: StoreClient, key: str, supervisor: Supervisor) -> None:
        self.owner = os.urandom(8).hex()
        self.records: dict[str, Record] = {}
        self.alive: set[str] = set()
        self.silence: dict[str, float] = {}
        """Counted in our own beats, so that a pause of ours is not held against another."""
        self.store_error: StoreError | None = None
        self._writer = writer
        self._key = key
        self._supervisor = supervisor
        self._mine: Record = {"owner": self.owner, "beat": 0}
        self._written: bytes | None = None
        self._claimed = False
        self._taken = ""
        self._tasks: list[asyncio.Task[None]] = []

    async def claim(self, taken: str, **fields: Any) -> None:
        """Takes our key. If a live launcher has it, raises with the message `taken`."""
        self._taken = taken
        self._mine.update(fields)
        value = json.dumps(self._mine).encode()

        def claim(store: Store) -> bool:
            held = store.get(self._key)
            if held is not None and store.wait({self._key: held}, _PROOF_OF_DEATH):
                held = None  # Its owner is alive, so the key is ours only if it has just left.
            return store.compare_and_set(self._key, held, value)

        if not await self._writer.call(claim):
            raise LaunchError(taken)
        self._claimed, self._written = True, value
        self._tasks.append(asyncio.create_task(self._beat()))

    def watch(self, reader: StoreClient, keys: Sequence[str]) -> None:
        self.records = {key: {} for key in keys}
        self.silence = dict.fromkeys(keys, 0.0)
        self._tasks.append(asyncio.create_task(self._read(reader, keys)))

    def publish(self, **fields: Any) -> "asyncio.Future[bool] | None":
        if not self._claimed or all(self._mine.get(k) == v for k, v in fields.items()):
            return None
        self._mine.update(fields)
        value = json.dumps(self._mine).encode()
        return self._writer.submit(lambda store: self._write(store, value))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

        def remove(store: Store) -> None:
            if _decode(store.get(self._key)).get("owner") == self.owner:
                store.delete(self._key)

        if self._claimed and self.store_error is None:
            await self._writer.attempt(remove, 1.0)

    def _write(self, store: Store, value: bytes) -> bool:
        while not store.compare_and_set(self._key, self._written, value):
            # A write that timed out may have landed, and a restarted server forgets.
            held = store.get(self._key)
            if held is not None and _decode(held).get("owner") != self.owner:
                return False
            self._written = held
        self._written = value
        return True

    async def _beat(self) -> None:
        written = None
        while True:
            await asyncio.sleep(_BEAT)
            if written is None or written.done():
                if written is not None and written.exception() is None and not written.result():
                    self._supervisor.abort(Verdict(1, self._taken))
                written = self.publish(beat=self._mine["beat"] + 1)
            for key in self.silence:
                self.silence[key] += _BEAT
            self._supervisor.notify()

    async def _read(self, reader: StoreClient, keys: Sequence[str]) -> None:
        known: dict[str, bytes | None] = dict.fromkeys(keys)

        def wait(store: Store) -> tuple[dict[str, bytes | None], StoreError | None]:
            try:
                return store.wait(known, _BEAT), None
            except StoreError as error:
                # Redis, etcd and links come back. A launcher whose port is closed does not.
                if store.persistent or os.strerror(errno.ECONNREFUSED) not in str(error):
                    raise
                return {}, error

        while self.store_error is None:
            try:
                changed, self.store_error = await reader.submit(wait)
            except StoreError as error:
                self._supervisor.console.debug(str(error))
                await asyncio.sleep(_BEAT / 4)
                continue
            for key, raw in changed.items():
                record = _decode(raw)
                if record and record.get("owner") == self.records[key].get("owner"):
                    self.alive.add(key)
                else:
                    self.alive.discard(key)
                self.records[key], self.silence[key] = record, 0.0
            known.update(changed)
            self._supervisor.notify()
            await asyncio.sleep(len(keys) / 2000)  # Many hosts' beats come in batches.
