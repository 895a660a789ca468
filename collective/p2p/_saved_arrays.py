"""Saved arrays, which other ranks pull with no call on the owner's side.

A saved value is never changed, only replaced, so a reply in flight stays whole. A reader asks an
owner one question at a time, and the next voids the last. So however slow a reader is, it keeps at
most one replaced value alive.
"""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

import msgpack

from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._channels import Channels
from kungfu.collective.p2p._turns import Turn, WaitLists
from kungfu.native import KungFuError

Version = int | str | None

_KEPT_VERSIONS = 3
_MOST_NAMES_LISTED = 8
_QUESTIONS, _REPLIES = "?", "!"


class NotSavedError(KungFuError, KeyError):
    """The owner holds no value of that name and version."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's would put the message in quotes.


class SavedArrays:
    """Both sides of `save` and `request`: this rank's values, and its questions to others."""

    def __init__(self, channels: Channels) -> None:
        self._router, self._channels = channels.router, channels
        self._values: dict[str, dict[Version, SendBuffer]] = {}  # Oldest first.
        self._numbers = itertools.count()
        self._replies: dict[int, tuple[int, asyncio.Task[None]]] = {}  # the last to each reader
        self._wait_lists: WaitLists = {}
        self._router.on_control(_QUESTIONS, self._on_question)

    def clear(self) -> None:
        self._values.clear()
        self._replies.clear()

    async def save(self, name: str, version: Version, source: SendBuffer) -> None:
        with Turn(self._wait_lists, ("save", name)) as turn:
            await turn.wait()
            await source.load()
            values = self._values.setdefault(name, {})
            values[version] = source
            for old in [key for key in values if key is not None][:-_KEPT_VERSIONS]:
                del values[old]

    async def request(self, rank: int, name: str, version: Version, target: ReceiveBuffer) -> Any:
        with Turn(self._wait_lists, ("request", rank)) as turn:
            await turn.wait()
            number = next(self._numbers)
            try:
                question = msgpack.packb((number, name, version))
                await self._router.send_control(rank, _QUESTIONS, question)
                await self._read_reply(rank, number, target)
            except NotSavedError:
                raise
            except BaseException:
                if not self._router.is_closed:
                    self._router.spawn(self._withdraw(rank, number))
                raise
        return await target.result()

    async def _read_reply(self, rank: int, number: int, target: ReceiveBuffer) -> None:
        channel = (rank, _REPLIES)
        while True:
            match (reply := await self._channels.peek(channel)).note:
                case (answered, str() | None as miss) if answered == number:
                    break
            if await self._channels.read(channel, None):  # It answers an interrupted request.
                self._channels.drop(channel)
        if miss is not None:
            self._channels.drop(channel)
            raise NotSavedError(miss)
        if not target.fits(reply.spec):
            advice = "Pass an out of that dtype and shape, or none."
            raise target.mismatch(reply.spec, rank, "saved", advice)
        if not await self._channels.read(channel, target.space(reply.spec)):
            raise KungFuError(f"rank {rank} gave up its reply")
        self._channels.drop(channel)

    async def _withdraw(self, rank: int, number: int) -> None:
        """Cancels a request, so that its owner frees the answer now, and not at our next one."""
        withdrawal = msgpack.packb((number, None, None))
        with suppress(KungFuError, TimeoutError):
            async with asyncio.timeout(1):
                await self._router.send_control(rank, _QUESTIONS, withdrawal)

    def _on_question(self, rank: int, question: bytes) -> None:
        match msgpack.unpackb(question):
            case [int() as number, str() | None as name, int() | str() | None as version]:
                pass
            case _:
                raise KungFuError(f"rank {rank} sent a garbled request")
        if rank in self._replies and self._replies[rank][0] <= number:
            self._replies.pop(rank)[1].cancel()
        if name is not None:
            task = self._router.spawn(self._reply(rank, number, name, version))
            self._replies[rank] = number, task

    async def _reply(self, rank: int, number: int, name: str, version: Version) -> None:
        with Turn(self._wait_lists, ("reply", rank)) as turn, suppress(KungFuError):
            await turn.wait()
            source = self._values.get(name, {}).get(version)
            miss = self._explain_miss(name, version) if source is None else None
            await self._channels.send((rank, _REPLIES), source or SendBuffer(b""), (number, miss))

    def _explain_miss(self, name: str, version: Version) -> str:
        owner = f"rank {self._router.rank}"
        if name in self._values:
            held = ", ".join(map(_spell, self._values[name]))
            return (
                f"{owner} does not hold {_spell(version)} of {name!r}. It holds {held}. "
                f"Only the last {_KEPT_VERSIONS} versions are kept."
            )
        names = ", ".join(map(repr, itertools.islice(self._values, _MOST_NAMES_LISTED)))
        if (unlisted := len(self._values) - _MOST_NAMES_LISTED) > 0:
            names += f" and {unlisted} more"
        return (
            f"{owner} has not saved {name!r}. It has saved {names or 'nothing'}. "
            "A request does not wait for a save: put a barrier between them."
        )


def _spell(version: Version) -> str:
    return "the unversioned value" if version is None else f"version {version!r}"
