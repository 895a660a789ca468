"""Sends and receives, which keep the order in which they start."""

import asyncio
from contextlib import suppress
from typing import Any

from kungfu.collective._errors import MismatchError, PeerLostError
from kungfu.collective.p2p._buffers import Bytes, Source, Target
from kungfu.collective.p2p._channels import Channel, Channels
from kungfu.collective.p2p._queues import Queues
from kungfu.collective.p2p._supervisor import Call, Supervisor
from kungfu.collective.p2p._turns import Lines, Turn

# A connection may close before the news arrives that its rank left in good order.
_GOODBYE_SECONDS = 0.4
_STILL_THERE = (
    "The message is still there: receive it with an out of that dtype and shape, or none."
)


class Messages:
    """A source that is `queued` is a snapshot, and does not wait for its receiver."""

    def __init__(self, channels: Channels, queues: Queues, supervisor: Supervisor) -> None:
        self._channels, self._queues, self._supervisor = channels, queues, supervisor
        self._senders: Lines = {}
        self._receivers: Lines = {}

    async def send(
        self, channel: Channel, source: Source, queued: bool, turn: Turn | None = None
    ) -> None:
        with turn or Turn(self._senders, channel) as turn:
            await turn.wait()
            await source.load()
            await (self._queues.put if queued else self._channels.send)(channel, source)

    async def receive(self, channel: Channel, target: Target, turn: Turn | None = None) -> Any:
        with turn or Turn(self._receivers, channel) as turn:
            await turn.wait()
            space = await self._fill(channel, target)
            try:
                result = await target.result()
            except BaseException:
                # Interrupted on the way to a GPU. The next receive gets the array instead.
                self._channels.keep(channel, space.tobytes())
                raise
            self._channels.drop(channel)
            return result

    async def receive_any(self, channels: list[Channel], target: Target, left: set[int]) -> int:
        """Receives from the first rank that has a message, and returns that rank."""
        # Taking a turn on every channel puts this receive ahead of all that start later.
        turns = {channel: Turn(self._receivers, channel) for channel in channels}
        watchers = {
            self._supervisor.spawn(self._watch(channel, turn, left)): channel
            for channel, turn in turns.items()
        }
        try:
            try:
                channel = await _first_with_message(watchers)
            finally:
                for watcher in watchers:
                    watcher.cancel()
                await asyncio.gather(*watchers, return_exceptions=True)
            for other in turns.keys() - {channel}:
                turns[other].__exit__()
            await self.receive(channel, target, turns[channel])
        finally:
            for turn in turns.values():
                turn.__exit__()
        return channel[0]

    async def _watch(self, channel: Channel, turn: Turn, left: set[int]) -> None:
        await turn.wait()
        try:
            await self._channels.peek(channel)
        except PeerLostError:
            if channel[0] not in left:
                await asyncio.sleep(_GOODBYE_SECONDS)
            if channel[0] in left:
                raise _HasLeft from None
            raise

    async def exchange(
        self,
        call: Call,
        outward: Channel,
        source: Source,
        queued: bool,
        inward: Channel,
        target: Target,
    ) -> Any:
        async def send(turn: Turn) -> None:
            try:
                await self.send(outward, source, queued, turn)
            except Exception as error:
                call.abort(error)
            else:
                if outward[0] != inward[0]:
                    call.ranks.discard(outward[0])

        misfit = None
        with Turn(self._senders, outward) as sending_turn:
            sending = self._supervisor.spawn(send(sending_turn))
            try:
                with Turn(self._receivers, inward) as turn:
                    await turn.wait()
                    try:
                        await self._fill(inward, target)
                        self._channels.drop(inward)
                    except MismatchError as error:
                        misfit = error
                call.ranks.intersection_update(outward[:1])
                if not sending.done():
                    await asyncio.wait([sending])
            finally:
                await _stop(sending)
        if misfit is not None:
            raise misfit
        # Only now, because it may write to the memory that was being sent.
        return await target.result()

    async def _fill(self, channel: Channel, target: Target) -> Bytes:
        while True:
            layout = (await self._channels.peek(channel)).layout
            if target.fits(layout):
                space = target.space(layout)
                if await self._channels.read(channel, space):
                    return space
            # Only its bytes prove that a misfit was not withdrawn. Taking them also ends the
            # send, which two ranks that exchange with wrong outs would both wait for.
            elif await self._channels.fetch(channel):
                raise target.mismatch(layout, channel[0], "sent", _STILL_THERE)


class _HasLeft(Exception):
    """A rank that left in good order is no reason to stop waiting for the others."""


async def _first_with_message(watchers: dict[asyncio.Task[None], Channel]) -> Channel:
    waiting = set(watchers)
    while waiting:
        ended, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        in_order = [watcher for watcher in watchers if watcher in ended]
        for watcher in sorted(in_order, key=lambda watcher: watcher.exception() is not None):
            with suppress(_HasLeft):
                watcher.result()
                return watchers[watcher]
    raise PeerLostError("every other rank has left", [rank for rank, _ in watchers.values()])


async def _stop(task: asyncio.Task[None]) -> None:
    """Outlasts further cancellations, because the task may be reading the caller's buffer."""
    interruption = None
    task.cancel()
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            interruption = error
    if interruption is not None:
        raise interruption
