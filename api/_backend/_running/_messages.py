"""Sends and receives, and the barrier that orders them.

They travel apart from collectives, which can overtake them. In Gloo, a message that was sent before
a barrier has arrived after it. So if a barrier finds a receive open, ranks list what they sent.
"""

from collections import Counter
from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np
from torch import Tensor as PlainTensor
from torch import cuda

from kungfu._backend._operations._tensors import Tensor, flatten, write_back
from kungfu._core import Handle
from kungfu.collective import Collective, operations
from kungfu.collective.group import GroupCore
from kungfu.collective.handle import wait_quietly
from kungfu.collective.operations import EngineRequest, Operation, Signature
from kungfu.collective.p2p import Steps, spell_array
from kungfu.transport.arrays import on_stream, plain_memory, update_array


class TaggedMessages:
    """Starts a group's sends and receives, and counts them for the barrier."""

    def __init__(self, core: GroupCore) -> None:
        self._core = core
        self._calls = core.peer_calls
        # Messages so far, by the other rank and the tag.
        self._sent: Counter[tuple[int, int]] = Counter()
        self._received: Counter[tuple[int, int]] = Counter()
        self._announced: Counter[tuple[int, int]] = Counter()
        # Receives that have not ended, oldest first, with their sources and tags.
        self._open: dict[object, tuple[Handle[int], int | None, int]] = {}

    def send(self, tensor: Tensor, dst: int, tag: int) -> Handle[None]:
        calls, name, handle = self._calls, f"tag {tag}", None
        if memory := _flat_memory(tensor, calls.tensor_note_end):
            handle = calls.repeat_in_background(calls.sends, memory, dst, name, None, NoneType)
        handle = handle or calls.send(flatten(tensor), dst, name=name).run_in_background()
        self._sent[dst, tag] += 1
        return handle

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Handle[int]:
        """Starts a receive, whose handle gives the sender's rank."""
        calls, name, token, handle = self._calls, f"tag {tag}", object(), None
        has_ended = False

        def finish(sender: Any = src) -> Any:
            nonlocal has_ended
            has_ended = True
            self._received[sender, tag] += 1
            self._open.pop(token, None)
            return sender

        if memory := _flat_memory(tensor, b""):
            handle = calls.repeat_in_background(calls.receives, memory, src, name, None, finish)
        handle = handle or self._receive_any_tensor(tensor, src, name, finish)
        self._open[token] = handle, src, tag
        if has_ended:
            self._open.pop(token, None)
        return handle

    def _receive_any_tensor(
        self, tensor: Tensor, src: int | None, name: str, finish: Callable[[Any], int]
    ) -> Handle[int]:
        flat = flatten(tensor)
        stream = cuda.current_stream(tensor.device) if tensor.is_cuda else None
        if src is not None:
            call = self._calls.recv(src, name=name, out=flat)
        elif self._core.layout.size > 1:
            call = self._calls.recv_any(name, flat)
        else:
            raise ValueError("cannot receive from any other rank: the group has only one")

        def fill(receiving: Steps[Any]) -> Steps[int]:
            result = yield from receiving
            with on_stream(stream):  # This may be another thread.
                write_back(tensor, flat)
            if stream is not None and not tensor.is_contiguous():
                written = stream.record_event()
                while not written.query():
                    yield None
            return finish(result[0] if src is None else src)

        call.steps = fill(call.steps)
        return call.run_in_background()

    def barrier(self) -> Operation[None]:
        """A barrier that also announces what was sent. `await_announced` must follow."""
        layout = self._core.layout
        for token, (handle, _, _) in self._open.copy().items():
            if handle.done():  # One that has failed is still listed.
                self._open.pop(token, None)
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
            for handle, src, tag in self._open.copy().values():
                senders = range(self._core.layout.size) if src is None else [src]
                if any(announced[each, tag] > self._received[each, tag] for each in senders):
                    wait_quietly(handle)
            if self._announced is announced:
                self._announced = Counter()


def _flat_memory(tensor: Tensor, note_end: bytes) -> tuple[Any, int, int, bytes, Tensor] | None:
    """A tensor as `start_message` takes it, if C can use it where it lies."""
    if type(tensor) is not PlainTensor or (found := plain_memory(tensor)) is None:
        return None
    storage, address, dtype, count = found
    return storage, address, count * dtype.itemsize, spell_array(dtype, (count,)) + note_end, tensor
