"""Sends and receives, which keep the order in which they start."""

import asyncio
from contextlib import suppress
from typing import Any

from kungfu.collective._errors import MismatchError, PeerLostError
from kungfu.collective.p2p._buffers import Bytes, ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._channels import Channel, Channels
from kungfu.collective.p2p._open_calls import OpenPeerCalls, PeerCall
from kungfu.collective.p2p._queues import SendQueues
from kungfu.collective.p2p._turns import Turn, WaitLists

# A connection may close before the news arrives that its rank left in good order.
_GOODBYE_SECONDS = 0.4
_STILL_THERE = (
    "The message is still there: receive it with an out of that dtype and shape, or none."
)


class Messenger:
    """Sends, receives and exchanges. A `queued` source is a snapshot, and waits for no receiver."""

    def __init__(self, channels: Channels, queues: SendQueues, open_calls: OpenPeerCalls) -> None:
        self._channels, self._queues, self._open_calls = channels, queues, open_calls
        self._senders: WaitLists = {}
        self._receivers: WaitLists = {}

    async def send(
        self, channel: Channel, source: SendBuffer, queued: bool, turn: Turn | None = None
    ) -> None:
        with turn or Turn(self._senders, channel) as turn:
            await turn.wait()
            await source.load()
            await (self._queues.put if queued else self._channels.send)(channel, source)

    async def receive(
        self, channel: Channel, target: ReceiveBuffer, turn: Turn | None = None
    ) -> Any:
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

    async def receive_any(
        self, channels: list[Channel], target: ReceiveBuffer, left: set[int]
    ) -> int:
        """Receives from the first rank that has a message, and returns that rank."""
        # Taking a turn on every channel puts this receive ahead of all that start later.
        turns = {channel: Turn(self._receivers, channel) for channel in channels}
        watchers = {
            self._open_calls.spawn(self._watch(channel, turn, left)): channel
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
                turns[other].release()
            await self.receive(channel, target, turns[channel])
        finally:
            for turn in turns.values():
                turn.release()
        return channel[0]

    async def _watch(self, channel: Channel, turn: Turn, left: set[int]) -> None:
        await turn.wait()
        try:
            await self._channels.peek(channel)
        except PeerLostError:
            if channel[0] not in left:
                await asyncio.sleep(_GOODBYE_SECONDS)
            if channel[0] in left:
                raise _RankLeftError from None
            raise

    async def exchange(
        self,
        call: PeerCall,
        outward: Channel,
        source: SendBuffer,
        queued: bool,
        inward: Channel,
        target: ReceiveBuffer,
    ) -> Any:
        async def send(turn: Turn) -> None:
            try:
                await self.send(outward, source, queued, turn)
            except Exception as error:
                call.abort(error)
            else:
                if outward[0] != inward[0]:
                    call.ranks.discard(outward[0])

        mismatch = None
        with Turn(self._senders, outward) as sending_turn:
            sending = self._open_calls.spawn(send(sending_turn))
            try:
                with Turn(self._receivers, inward) as turn:
                    await turn.wait()
                    try:
                        await self._fill(inward, target)
                        self._channels.drop(inward)
                    except MismatchError as error:
                        mismatch = error
                call.ranks.intersection_update(outward[:1])
                if not sending.done():
                    await asyncio.wait([sending])
            finally:
                await _stop(sending)
        if mismatch is not None:
            raise mismatch
        # Only now, because it may write to the memory that was being sent.
        return await target.result()

    async def _fill(self, channel: Channel, target: ReceiveBuffer) -> Bytes:
        while True:
            spec = (await self._channels.peek(channel)).spec
            if target.fits(spec):
                space = target.space(spec)
                if await self._channels.read(channel, space):
                    return space
            # Only its bytes prove that a mismatch was not withdrawn. Taking them also ends the
            # send, which two ranks that exchange with wrong outs would both wait for.
            elif await self._channels.fetch(channel):
                raise target.mismatch(spec, channel[0], "sent", _STILL_THERE)


class _RankLeftError(Exception):
    """A rank has left in good order, which is no reason to stop waiting for the others."""


async def _first_with_message(watchers: dict[asyncio.Task[None], Channel]) -> Channel:
    waiting = set(watchers)
    while waiting:
        ended, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        in_order = [watcher for watcher in watchers if watcher in ended]
        for watcher in sorted(in_order, key=lambda watcher: watcher.exception() is not None):
            with suppress(_RankLeftError):
                watcher.result()
                return watchers[watcher]
    raise PeerLostError("every other rank has left", [rank for rank, _ in watchers.values()])


async def _stop(task: asyncio.Task[None]) -> None:
    """Cancels `task` and awaits its end, even if cancelled: it may be reading a user's buffer."""
    interruption = None
    task.cancel()
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            interruption = error
    if interruption is not None:
        raise interruption
