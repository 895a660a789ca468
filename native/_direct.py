"""What Python calls without cffi, which is too slow for small calls. See `src/python`."""

from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NamedTuple, Protocol

from kungfu.native._library import __file__ as _path
from kungfu.native._library import ffi, lib

WAITING: int = lib.KF_WAITING
TRANSFERRED: int = lib.KF_TRANSFERRED

# A hash, the operation and the arrays' layouts as bytes, and the options' names and values.
ShortcutKey = tuple[int, bytes, tuple[object, ...]]


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Shortcut(NamedTuple):
    """All that C needs to repeat one collective. It reads the fields by position."""

    key: ShortcutKey
    engine: int  # the address of a `kf_engine`
    program: int  # the address of a `kf_program`
    allocate: Callable[[], Any] | None  # makes a missing `out`. None if this rank gets no result
    locate: Callable[[int, int], int] | None  # as `Arena.locate`
    wait: Callable[[int], object]  # takes over a call that is slow or has failed, by its address
    program_owner: object
    # A key holds only the identity of each dtype, so they must stay alive.
    dtypes: tuple[object, ...]


class RecordedCall(Protocol):
    """A call in the journal that the engine does not run."""

    def end(self, has_failed: bool, /) -> None: ...


class Transfer(Protocol):
    """A send, receive or ping, as in `src/messages/transfer.h`. Dropping it retracts it."""

    state: int
    sender: int  # the number of a receive's peer, once it is taken
    sent: int  # the bytes of a send that have been framed
    is_offered: int
    ping_ns: int
    # Of one that was posted on a route.
    route: Any
    recorded: RecordedCall

    def wait(self, seconds: float, yields: bool, /) -> int: ...
    def watch(self) -> int: ...
    def release(self) -> None: ...
    def retract(self) -> None: ...

    def settle(self, seconds: float, /) -> bool:
        """Waits for one on a route. If it succeeds, takes it and ends its record."""

    def arrival(self) -> tuple[int, int, int, int, bytes] | None:
        """Of its message: the number, the peer's number, the size, the bytes here, and the note."""

    def supply(self, number: int, memory: Any, /) -> bool:
        """Gives it a buffer for the message of this number. A size makes new `bytes`."""

    def take(self) -> Any:
        """The payload as bytes, or its size if it lies in the caller's buffer."""

    def take_in_place(self) -> None:
        """Takes a payload that is not in the caller's buffer. The transfer becomes its buffer."""


_loader = ExtensionFileLoader("kungfu.native._direct_library", _path)
_module = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=_loader.path))

# (ndarray). This package cannot import NumPy, which the launcher does without.
set_array_type: Callable[[type], None] = _module.set_array_type
# (operation, a call's arguments) -> its key, or None if it can have no shortcut.
shortcut_key: Callable[..., ShortcutKey | None] = _module.shortcut_key
# (shortcuts by hash, operation, a call's arguments) -> the result, or NotImplemented on a miss.
repeat_call: Callable[..., Any] = _module.repeat_call
# (a `kf_peer`'s address, mode, key, memory, note). Memory is None, a buffer, or a tuple of an
# owner, an address and a size.
post_transfer: Callable[[int, int, bytes, Any, bytes], Transfer] = _module.post_transfer
# (routes by name and rank, array, rank, name, timeout) -> whether it has made the call. In place
# of the array may stand a tuple of memory, with the note as its fourth entry.
repeat_message: Callable[[Any, Any, Any, Any, Any], bool] = _module.repeat_message
# The same without waiting. It returns the transfer if that has not yet succeeded.
start_message: Callable[[Any, Any, Any, Any, Any], Transfer | bool] = _module.start_message
# (a function, its module, name and doc, [the routes of sends, of receives, the shortcuts], its
# place in that list, its operation) -> the same function in C, which tries that table first.
call_directly: Callable[[Any, str, str, str, list[object], int, object], Any]
call_directly = _module.call_directly
# (a `kf_mailbox`'s address) -> the watched transfers that have moved on, and None for notices.
collect_transfers: Callable[[int], list[Transfer | None]] = _module.collect
# ((a `kf_recorder`'s address or 0, its owner), a `journal_label`)
record_call: Callable[[tuple[int, object], bytes], RecordedCall] = _module.record_call
