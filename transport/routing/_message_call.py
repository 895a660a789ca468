"""A router's send, receive or ping that did not end at once."""

from kungfu.native import Transfer, lib
from kungfu.transport.protocol._call import RouterCall
from kungfu.transport.routing._mailbox import WAITING
from kungfu.transport.routing._peers import PeerTable


class MessageCall(RouterCall):
    """Follows a transfer to its end. `room` is the size of a receive's `into`."""

    def __init__(
        self,
        peers: PeerTable,
        transfer: Transfer,
        mode: int,
        address: str | None,
        name: str = "",
        room: int = 0,
    ) -> None:
        self._peers, self.transfer, self._mode = peers, transfer, mode
        self._address, self._name, self._room = address, name, room
        self._look()

    def retract(self) -> None:
        self.transfer.retract()

    def progress(self) -> tuple[str, OSError | None]:
        transfer, mode = self.transfer, self._mode
        if self._address and (report := self._peers.get(self._address).dial_report(mode)):
            return report
        if mode & lib.KF_RECEIVES:
            if (arrival := transfer.arrival()) is None:
                return "No such message came. Does the sender use this name and kind?", None
            return f"Only {arrival[3]} of {arrival[2]} bytes came.", None
        if mode & lib.KF_SENDS and transfer.is_offered and not transfer.sent:
            text = "The peer never asked for the message. Does it receive with this name and kind?"
            return text, None
        return "", None

    def _look(self) -> None:
        transfer = self.transfer
        while (state := self._peers.mailbox.watch(transfer, self._look)) == lib.KF_NEEDS_BUFFER:
            if arrival := transfer.arrival():
                try:
                    transfer.supply(arrival[0], arrival[2])
                except (MemoryError, OverflowError):
                    return self.fail(self._error(lib.KF_NO_MEMORY))
        if state not in (WAITING, lib.KF_RETRACTED):
            self.finish(None if state == lib.KF_TRANSFERRED else self._error(state))

    def _error(self, state: int) -> Exception:
        if state not in (lib.KF_TOO_LARGE, lib.KF_NO_MEMORY):
            return self._peers.error_for(state, self._address)
        if (arrival := self.transfer.arrival()) is None:
            return MemoryError("no memory is left for a message")
        sender, size = self._peers.by_number[arrival[1]].address, arrival[2]
        if state == lib.KF_NO_MEMORY:
            return MemoryError(f"no memory for {size} bytes from {sender}")
        return ValueError(
            f"the message {self._name!r} from {sender} has {size} bytes, but into= "
            f"holds {self._room}. Receive it again with a larger buffer."
        )
