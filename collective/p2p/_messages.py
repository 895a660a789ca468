"""Sends and receives, which keep the order in which they start."""

import asyncio
from contextlib import ExitStack
from typing import Any

from kungfu.collective._errors import MismatchError, PeerLostError
from kungfu.collective.p2p._buffers import Bytes, ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._channels import Channel, Channels
from kungfu.collective.p2p._group_router import PeerCall
from kungfu.collective.p2p._queues import SendQueues
from kungfu.collective.p2p._turns import Turn, WaitLists

# A connection may close before the news arrives that its rank left in good order.
_GOODBYE_SECONDS = 0.4
_STILL_THERE = (
    "The message is still there: receive it with an out of that dtype and shape, or none."
)


class Messenger:
    """Sends, receives and exchanges. A snapshot is queued, and waits for no receiver."""

    def __init__(self, channels: Channels, queues: SendQueues, left: set[int]) -> None:
        self._channels, self._queues, self._left = channels, queues, left
        self._senders: WaitLists = {}
        self._receivers: WaitLists = {}

    async def send(self, channel: Channel, source: SendBuffer, turn: Turn | None = None) -> None:
        with turn or Turn(self._senders, channel) as turn:
            await turn.wait()
            await source.load()
            await (self._queues.put if source.is_snapshot else self._channels.send)(channel, source)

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

    async def receive_any(self, channels: list[Channel], target: ReceiveBuffer) -> int:
        """Receives from the first rank that has a message, and returns that rank."""
        with ExitStack() as stack:
            # Taking a turn on every channel puts this receive ahead of all that start later.
            turns = {each: stack.enter_context(Turn(self._receivers, each)) for each in channels}
            channel = await self._first_with_message(turns)
            for other in turns.keys() - {channel}:
                turns[other].release()
            await self.receive(channel, target, turns[channel])
        return channel[0]

    async def _first_with_message(self, turns: dict[Channel, Turn]) -> Channel:
        watchers = [self._channels.router.spawn(self._watch(*each)) for each in turns.items()]
        try:
            for earliest in asyncio.as_completed(watchers):
                if channel := await earliest:
                    return channel
            raise PeerLostError("every other rank has left", [rank for rank, _ in turns])
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.gather(*watchers, return_exceptions=True)

    async def _watch(self, channel: Channel, turn: Turn) -> Channel | None:
        """Gives `channel` once it has a message, or None if its rank leaves in good order."""
        await turn.wait()
        try:
            await self._channels.peek(channel)
        except PeerLostError:
            if channel[0] not in self._left:
                await asyncio.sleep(_GOODBYE_SECONDS)
            if channel[0] in self._left:
                return None
            raise
        return channel

    async def exchange(
        self,
        call: PeerCall,
        outward: Channel,
        source: SendBuffer,
        inward: Channel,
        target: ReceiveBuffer,
    ) -> Any:
        async def send(turn: Turn) -> None:
            try:
                await self.send(outward, source, turn)
            except Exception as error:
                call.abort(error)
            else:
                if outward[0] != inward[0]:
                    call.ranks.discard(outward[0])

        failure = None  # Raised outside the task group, which would wrap it.
        with Turn(self._senders, outward) as sending_turn:
            # It outlasts the send even if cancelled: that may be reading the user's buffer.
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(send(sending_turn))
                try:
                    with Turn(self._receivers, inward) as turn:
                        await turn.wait()
                        await self._fill(inward, target)
                        self._channels.drop(inward)
                except Exception as error:
                    failure = error
                if isinstance(failure, MismatchError | None):
                    call.ranks.intersection_update(outward[:1])
                else:
                    sending.cancel()
        if failure is not None:
            raise failure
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
            elif await self._channels.read(channel, None):
                raise target.mismatch(spec, channel[0], "sent", _STILL_THERE)
