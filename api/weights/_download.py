"""A subscriber's copy of a version, in shared memory that never changes while others read it."""

import asyncio
import contextlib
import mmap
import os
from collections import defaultdict
from typing import Any

import numpy as np

from kungfu.native import create_shared
from kungfu.weights._chunks import Manifest, Snapshot, chunk_bytes


class Download(Snapshot):
    descriptor = -1  # until it has memory
    # Its memory is then never reused: others may still map it, and the kernel counts its users.
    is_shared = False

    def __init__(self, manifest: Manifest, ticket: bytes) -> None:
        super().__init__(manifest, np.empty(0, np.uint8))
        self.ticket = ticket
        self.missing = set(range(len(manifest.checksums)))
        self.has_ended = False
        # By chunk, or None for the end.
        self._events: defaultdict[int | None, asyncio.Event] = defaultdict(asyncio.Event)

    def take_over(self, old: "Download") -> None:
        """Takes its memory if nothing else can see that. New memory costs more than a copy."""
        if old.descriptor < 0 or old.is_shared or old.manifest.size != self.manifest.size:
            return
        old.data = np.empty(0, np.uint8)
        with contextlib.suppress(BufferError):  # A reply or an update still reads it.
            old._memory.close()
            self._map(os.dup(old.descriptor))

    def store(self, index: int, chunk: Any) -> None:
        if self.descriptor < 0:
            self._map(create_shared(self.manifest.size))
        # Writing through the mapping would clear each page first.
        offset, rest = index * chunk_bytes(self.manifest.size), memoryview(chunk)
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]
        self.missing.discard(index)
        if (event := self._events.pop(index, None)) is not None:
            event.set()

    def adopt(self, descriptor: int) -> None:
        """Takes the memory in which another subscriber of this host has checked the version."""
        self.release()
        self._map(descriptor)
        self.is_shared = True
        self.missing.clear()

    def end(self) -> None:
        """It is whole, or has been given up."""
        self.has_ended = True
        while self._events:
            self._events.popitem()[1].set()

    def release(self) -> None:
        """Tracebacks may keep this object until a collection, but must not keep its memory."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
            del self._memory
        self.descriptor, self.data = -1, np.empty(0, np.uint8)
        self.missing = set(range(len(self.manifest.checksums)))

    async def wait_for(self, index: int | None) -> bool:
        """Waits for a chunk, or with None for all. Returns False if it will not come."""
        if not self.has_ended and (index is None or index in self.missing):
            await self._events[index].wait()
        return not self.missing if index is None else index not in self.missing

    def _map(self, descriptor: int) -> None:
        try:
            self._memory = mmap.mmap(descriptor, self.manifest.size, prot=mmap.PROT_READ)
        except BaseException:
            os.close(descriptor)
            raise
        self.descriptor, self.data = descriptor, np.frombuffer(self._memory, np.uint8)
