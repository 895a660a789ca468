"""Sends and receives, and the barrier that orders them.

They travel apart from collectives, which can overtake them. In Gloo, a message that was sent before
a barrier has arrived after it. So if a barrier finds a receive open, ranks list what they sent.
"""

from collections import Counter
from threading import TIMEOUT_MAX, Event

import numpy as np

from kungfu._backend._operations._tensors import Tensor, flatten, write_back
from kungfu._core import Handle, Session
from kungfu.collective import Collective, operations
from kungfu.collective.arrays import update_array
from kungfu.collective.operations import EngineRequest, Operation, Signature


class TaggedMessages:
    """Starts a group's sends and receives, and counts them for the barrier."""

    def __init__(self, session: Session) -> None:
        self._session, self._core = session, session.core
        self._calls = session.core.peer_calls
        # Messages so far, by the other rank and the tag.
        self._sent: Counter[tuple[int, int]] = Counter()
        self._received: Counter[tuple[int, int]] = Counter()
        self._announced: Counter[tuple[int, int]] = Counter()
        # Receives that have not ended, oldest first, with their sources and tags.
        self._open: dict[Event, tuple[int | None, int]] = {}

    def send(self, tensor: Tensor, dst: int, tag: int) -> Handle[None]:
        sending = self._calls.send(flatten(tensor), dst, name=f"tag {tag}")
        handle = self._session.start(self._core, sending)
        self._sent[dst, tag] += 1
        return handle

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Handle[int]:
        """Starts a receive, whose handle gives the sender's rank."""
        flat, name, ended = flatten(tensor), f"tag {tag}", Event()
        if src is None:
            receiving = self._calls.recv_any(flat, name=name)
        else:
            receiving = self._calls.recv(src, name=name, out=flat)

        async def fill() -> int:
            try:
                result = await receiving
                write_back(tensor, flat)
                self._received[sender := result if src is None else src, tag] += 1
                return sender
            finally:
                del self._open[ended]
                ended.set()

        self._open[ended] = src, tag
        return self._session.start(self._core, fill())

    def barrier(self) -> Operation[None]:
        """A barrier that also announces what was sent. `await_announced` must follow."""
        layout = self._core.layout
        flag = update_array(any_open := np.array(bool(self._open)))
        signature = Signature(
            "barrier", Collective.ALL_REDUCE, flag.dtype, op="max", detail="of all ranks"
        )
        yield EngineRequest(signature, flag, flag, is_last=False)
        if any_open:
            rows = [(layout.rank, *key, count) for key, count in self._sent.copy().items()]
            own = np.array(rows, np.int64).reshape(-1, 4)
            table = (yield from operations.all_gather(layout, own, concat=True)).tolist()
            counts = {(src, tag): count for src, dst, tag, count in table if dst == layout.rank}
            self._announced = Counter(counts)

    def await_announced(self) -> None:
        """Waits for each open receive whose message was sent before the last barrier."""
        if announced := self._announced:
            for ended, (src, tag) in self._open.copy().items():
                senders = range(self._core.layout.size) if src is None else [src]
                if any(announced[each, tag] > self._received[each, tag] for each in senders):
                    ended.wait(min(self._core.engine.timeout, TIMEOUT_MAX))
            if self._announced is announced:
                self._announced = Counter()
