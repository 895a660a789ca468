"""Runs a group's asynchronous calls on CUDA tensors: in order, on a stream of the group's own.

As on NCCL, a call may use what an earlier one writes, with no `wait` between them. The torch code
around a call must therefore run after that of the one before, so the completer runs all of it.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from kungfu._backend._operations._tensors import Tensor
from kungfu._backend._running._work import Completer, Work
from kungfu._frameworks._torch_distributed import never_compiled
from kungfu.collective.engine import Engine, Task
from kungfu.collective.operations import Operation
from kungfu.native import new_stream
from kungfu.transport.arrays import on_stream

# Those of closed groups. Torch keeps free memory for each stream, so there should be few.
_spare_streams: defaultdict[Any, list[Any]] = defaultdict(list)


class GroupStreams:
    """A group's stream on each device. Those of torch's pool are shared with users and NCCL."""

    def __init__(self) -> None:
        self._streams: dict[Any, Any] = {}

    def on(self, device: Any) -> Any:
        if (stream := self._streams.get(device)) is None:
            try:
                stream = _spare_streams[device].pop()
            except IndexError:
                stream = torch.cuda.ExternalStream(new_stream(device.index or 0), device)
            stream = self._streams.setdefault(device, stream)
        return stream

    def order_current_stream(self, device: Any) -> None:
        """Before a call that runs on the current stream."""
        if (stream := self._streams.get(device)) is not None:
            torch.cuda.current_stream(device).wait_stream(stream)

    def close(self) -> None:
        while self._streams:
            device, stream = self._streams.popitem()
            _spare_streams[device].append(stream)


class _QueuedCall:
    """A call that begins only when it is waited for."""

    def __init__(self, run: Callable[[], None]) -> None:
        self.wait = run

    def done(self) -> bool:
        return False


@never_compiled
class GpuWork(Work):
    """It has ended on the host once all of it is queued on `stream`."""

    def __init__(
        self,
        operation: Operation[None],
        tensors: list[Tensor],
        inputs: list[Tensor],
        stream: Any,
        completer: Completer,
        engine: Engine,
    ) -> None:
        super().__init__(tensors, _QueuedCall(self._run), completer, engine.unreported)
        self._operation, self._stream, self._engine = operation, stream, engine
        self._must_finish = not threading.current_thread().daemon
        for tensor in (*tensors, *inputs):
            # So that their memory is not reused if they are dropped before `wait`.
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else [tensor]:
                part.record_stream(stream)
        # Only now, since that has made the stream wait for results of functional collectives.
        self._start, self._end = torch.cuda.current_stream(stream.device).record_event(), None
        self._hand_over()

    def wait(self, timeout: timedelta | None = None) -> bool:
        super().wait(timeout)
        self.synchronize()
        return True

    def synchronize(self) -> None:
        """Makes the current stream wait for the call, if that has been queued."""
        if self._engine.nccl.is_aborted and self._engine.nccl.is_busy:
            self._engine.unreported.note_raised()
            raise self._engine.error_for("A call on the GPU")
        if self._end is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._end)

    def is_completed(self) -> bool:
        return super().is_completed() and (self._end is None or bool(self._end.query()))

    def _run(self) -> None:
        started = time.monotonic()
        try:
            with on_stream(self._stream):
                self._stream.wait_event(self._start)
                task = Task(self._engine, self._operation)
                task.reaches_script = False
                task.run()
                self._end = self._stream.record_event()
            self._engine.tasks.finish_started_before(started)
        except Exception as error:
            if self._must_finish:
                self._engine.unreported.note_failure(error, started)
            raise

    def _complete_future(self) -> None:
        with on_stream(self._stream):  # A future's users wait for the stream that completes it.
            super()._complete_future()
