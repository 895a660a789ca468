"""Makes and counts every call of the torch front ends, so that a rank in `join` can match it.

A rank that has joined tells the others, who from then on describe each call to it, beginning with
those still open. A call is known by its name and by how often that name has been used, which lets
the joined rank pass over those that it has made already. Until a rank joins, nothing is sent.
"""

import queue
import threading
from collections import Counter, OrderedDict, deque
from functools import partial
from typing import Any, NamedTuple

import msgpack
import torch

from kungfu import Group, Handle, MismatchError
from kungfu._core import ObjectIdentity, calls_for, check_group, reset_numbering, resolve_group
from kungfu.collective.handle import with_callback
from kungfu.torch._calls._adasum import adasum

_CHANNEL = "kungfu.torch.join"
# What a joined rank answers with, where a call needs its data.
JOIN_CALL = "join"
# Bounds the memory of scripts that put the step number in their names.
_NAMES_REMEMBERED = 1 << 16


class _ThreadContext(threading.local):
    purpose = ""  # of the calls that give none, during a backward pass
    last_call: Any = None  # its tracker and its name


this_thread = _ThreadContext()


class CallRecord(NamedTuple):
    """What a joined rank is told of a call."""

    name: str | None
    use: int  # how often the name has been used, with this call
    method: str
    arrays: list[tuple[Any, Any]]  # dtypes and shapes
    options: dict[str, Any]
    tag: str
    purpose: str

    @property
    def allows_joined_ranks(self) -> bool:
        """Whether the call means something without a joined rank's data."""
        if self.method == "all_gather":
            return bool(self.options.get("concat"))
        return self.method in ("all_reduce", "grouped_all_reduce", "adasum", "barrier")


class CallTracker:
    """Makes the calls of one group, and describes them to the ranks that have joined."""

    def __init__(self, group: Group) -> None:
        self.group = group
        # (rank, a call of its), or (rank, None) once it has joined and so will make no more.
        self.inbox: queue.SimpleQueue[tuple[int, CallRecord | None]] = queue.SimpleQueue()
        self.shuffling: Any = None  # a ShardSampler's seed and length, until a step compares them
        self._lock = threading.RLock()
        self._uses: OrderedDict[str | None, int] = OrderedDict()
        self._open: dict[tuple[str | None, int], tuple[CallRecord, Handle[Any] | None]] = {}
        self._forwards: Counter[str | None] = Counter()  # since the last backward pass
        self._backwards = 0
        self._joined: set[int] = set()
        self._has_joined = False
        self._sends: deque[Handle[None]] = deque()
        group.on_control(_CHANNEL, self._on_message)

    def run(
        self, method: str, *x: Any, name: str | None = None, purpose: str = "", **options: Any
    ) -> Any:
        """Calls the group's `method`. It matches only calls that have the same `purpose`."""
        call = self._record(method, x, name, "", purpose, options)
        result = self.make(call, *x, background=False, **options)
        self._close(call)
        return result

    def start(
        self, method: str, *x: Any, name: str | None = None, tag: str = "", **options: Any
    ) -> Handle[Any]:
        """Starts the group's `method` in the background. A joined rank is told the `tag`."""
        call = self._record(method, x, name, tag, "", options)
        handle = self.make(call, *x, background=True, **options)
        with self._lock:
            self._open[call[:2]] = call, handle
        return with_callback(handle, partial(self._close, call))

    def make(self, call: CallRecord, *x: Any, background: bool, **options: Any) -> Any:
        """Makes a call that has been counted. Gives its result, or in the background a handle."""
        try:
            group = calls_for(self.group, call.purpose) if call.purpose else self.group
            if call.method == "adasum":
                label = f"{call.name or ''}/adasum {call.use}"
                return adasum(group, label, *x, background=background, **options)
            function = getattr(group, call.method + "_async" * background)
            return function(*x, name=call.name, **options)
        except BaseException as error:
            if isinstance(error, TypeError | ValueError):  # It was refused, and so never made.
                with self._lock:
                    self._uses[call.name] = call.use - 1
            self._close(call, error)
            raise

    def name_of(self, identity: ObjectIdentity) -> str:
        """The name of an object, such as a layer, that is the same on every rank."""

        def gather(rows: Any, purpose: str) -> Any:
            return self.run("all_gather", torch.from_numpy(rows), concat=True, purpose=purpose)

        return identity.name(self.group, gather)

    def count_forward(self, name: str | None) -> str:
        """Numbers a call, to tell it from the others that a backward pass may reach.

        The numbers come round again as a training loop does, so that purposes stay few.
        """
        with self._lock:
            if len(self._forwards) > _NAMES_REMEMBERED:
                self._forwards.clear()
            self._forwards[name] += 1
            return f"call {self._forwards[name]}{'ab'[self._backwards % 2]}"

    def count_backward(self) -> None:
        with self._lock:
            self._backwards += bool(self._forwards)
            self._forwards.clear()

    def _close(self, call: CallRecord, error: BaseException | None = None) -> None:
        with self._lock:
            self._open.pop(call[:2], None)
        # Read from the error, which may arrive before the news that the rank has joined.
        if isinstance(error, MismatchError) and JOIN_CALL in error.calls.values():
            rank = next(rank for rank, name in error.calls.items() if name == JOIN_CALL)
            raise MismatchError(
                f"{call.method} needs every rank, but join() was called by rank {rank}. "
                "Make this call after join().",
                error.calls,
            ) from error

    def announce_joining(self) -> None:
        with self._lock:
            self._has_joined = True
            for rank in range(self.group.size()):
                if rank != self.group.rank():
                    self._send_open_calls(rank)
                    self._send(rank, None)

    def finish_joining(self) -> None:
        """Ends a join. Call it before the last collective, after which a rank may join again."""
        with self._lock:
            self._has_joined = False
            self._joined.clear()
            # A rank that joined early has counted less.
            self._forwards.clear()
            self._backwards = 0
            reset_numbering(self.group)
            sends, self._sends = self._sends, deque()
        for send in sends:
            send.wait()

    def claim(self, call: CallRecord) -> bool:
        """Counts another rank's call as made here too. False if it had been already."""
        with self._lock:
            if call.use <= self._uses.get(call.name, 0):
                return False
            self._count(call.name)
            return True

    def open_handles(self, name: str) -> list[Handle[Any]]:
        with self._lock:
            return [handle for call, handle in self._open.values() if handle and call.name == name]

    def _record(
        self, method: str, x: Any, name: str | None, tag: str, purpose: str, options: dict[str, Any]
    ) -> CallRecord:
        tensors = x[0] if x and method in ("grouped_all_reduce", "adasum") else x
        arrays = [(each.dtype, each.shape) for each in tensors if isinstance(each, torch.Tensor)]
        shared: dict[str, Any] = {key: options[key] for key in ("op", "concat") if key in options}
        if options.get("compression"):
            shared["compression"] = "int8"  # A joined rank has no error to feed back.
        purpose, this_thread.last_call = purpose or this_thread.purpose, (self, name)
        with self._lock:
            call = CallRecord(name, self._count(name), method, arrays, shared, tag, purpose)
            self._open[call[:2]] = call, None
            for rank in self._joined:
                self._send(rank, call)
        return call

    def _count(self, name: str | None) -> int:
        self._uses[name] = use = self._uses.pop(name, 0) + 1
        if len(self._uses) > _NAMES_REMEMBERED:
            if None in self._uses:
                self._uses.move_to_end(None)
            self._uses.popitem(last=False)
        return use

    def _on_message(self, rank: int, data: bytes) -> None:
        fields = msgpack.unpackb(data)
        if fields is None:
            with self._lock:
                self._joined.add(rank)
                if not self._has_joined:
                    self._send_open_calls(rank)
        self.inbox.put((rank, fields and CallRecord(*fields)))

    def _send_open_calls(self, rank: int) -> None:
        for call, _ in self._open.values():
            self._send(rank, call)

    def _send(self, rank: int, call: CallRecord | None) -> None:
        # A failed send means a lost rank, which the call itself reports.
        while self._sends and self._sends[0].done():
            self._sends.popleft()
        data = msgpack.packb(call, default=str)
        self._sends.append(self.group.send_control_async(rank, _CHANNEL, data))


_creation_lock = threading.Lock()


def tracker_of(group: Group | None) -> CallTracker:
    # Kept on the group, so that the two are freed together.
    attributes = vars(group := resolve_group(check_group(group)))
    if "_torch_tracker" not in attributes:
        with _creation_lock:
            if "_torch_tracker" not in attributes:
                attributes["_torch_tracker"] = CallTracker(group)
    tracker: CallTracker = attributes["_torch_tracker"]
    return tracker
