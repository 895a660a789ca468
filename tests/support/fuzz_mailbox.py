"""A C mailbox with no thread, whose bytes are carried by hand, and the fuzz target for it."""

import mmap
import select
import socket
import struct
from contextlib import ExitStack
from typing import NamedTuple

from kungfu.native import address_of, collect_transfers, ffi, lib, post_transfer

# As native/src/messages/state.h has them, without the encoder.
MESSAGE, OFFER, ASK, DATA, WITHDRAW, CREDIT, PING, PONG, GOODBYE, PUSH, SKIP = range(1, 12)
HEADER = struct.Struct("<HHIQQ")
LARGEST_EAGER, CHUNK, WINDOW = 256 << 10, 1 << 20, 4 << 20
_GUARD = b"?" * 16
_scratch = ffi.new("char[]", CHUNK)


class Frame(NamedTuple):
    type: int
    ticket: int = 0
    size: int = 0
    key: bytes = b""
    note: bytes = b""
    payload: bytes = b""

    def __bytes__(self):
        header = HEADER.pack(self.type, len(self.key), len(self.note), self.ticket, self.size)
        return header + self.key + self.note + self.payload


def message(key, payload, note=b""):
    return Frame(MESSAGE, 0, len(payload), key, note, payload)


def data(ticket, payload, type=DATA):
    return Frame(type, ticket, len(payload), payload=payload)


def parse(stream):
    frames, start = [], 0
    while start < len(stream):
        type, key_size, note_size, ticket, size = HEADER.unpack_from(stream, start)
        start, parts = start + HEADER.size, []
        for length in (key_size, note_size, size if type in (MESSAGE, DATA, PUSH) else 0):
            parts.append(stream[start : (start := start + length)])
        frames.append(Frame(type, ticket, size, *parts))
    assert start == len(stream), "the last frame is cut short"
    return frames


class Mailbox(ExitStack):
    """On leaving, it closes, and checks the guard bytes around its buffers."""

    def __init__(self):
        super().__init__()
        self.native, self._guarded = lib.kf_mailbox_new(False), []
        self.any = Peer(self, lib.kf_mailbox_any_peer(self.native))
        self.callback(self._check_guards)
        self.callback(lib.kf_mailbox_close, self.native)
        self._poller = select.poll()
        self._poller.register(lib.kf_mailbox_descriptor(self.native), select.POLLIN)

    def peer(self, number=1, kind=lib.KF_PEER_TO_PEER):
        return Peer(self, lib.kf_peer_new(self.native, number), kind)

    def run(self):
        """Collects as a loop would, only while it is woken. So a lost wake-up shows."""
        collected = []
        while self._poller.poll(0):
            collected += collect_transfers(address_of(self.native))
        return [transfer for transfer in collected if transfer is not None]

    def notices(self):
        """Each is a peer's number, with the kinds to dial or a control message's key."""
        notice, found = ffi.new("kf_notice *"), []
        while lib.kf_mailbox_take_notice(self.native, notice):
            size = notice.key_size
            found.append((notice.peer, notice.wanted if size < 0 else ffi.unpack(notice.key, size)))
        return found

    def buffer(self, size):
        self._guarded.append(memory := bytearray(_GUARD + bytes(size) + _GUARD))
        return memoryview(memory)[len(_GUARD) : -len(_GUARD)]

    def _check_guards(self):
        assert all(each.startswith(_GUARD) and each.endswith(_GUARD) for each in self._guarded)


class Peer:
    """A `kf_peer`. Once it is connected, the test plays the far end of its channel."""

    def __init__(self, mailbox, native, kind=lib.KF_PEER_TO_PEER):
        self.mailbox, self.native, self.kind = mailbox, native, kind
        mailbox.callback(lib.kf_peer_release, native)

    def connect(self, *, rings=False, window=0):
        self.sockets = [self.mailbox.enter_context(end) for end in socket.socketpair()]
        # So that frames stop halfway.
        self.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
        self._near, self._far = (ffi.new("kf_link *", [end.fileno()]) for end in self.sockets)
        self._near.window = window
        if rings:
            self._rings = ffi.from_buffer(mmap.mmap(-1, lib.kf_link_rings_size()))
            for side, link in enumerate([self._near, self._far]):
                lib.kf_link_attach_rings(link, self._rings, side)
        self.channel = lib.kf_channel_open(self.native, self.kind, self._near)
        # Through `self`, which keeps the links alive until then.
        self.mailbox.callback(lambda: lib.kf_channel_close(self.channel))
        return self

    @property
    def state(self):
        return lib.kf_channel_look(self.channel)

    def post(self, mode, key=b"", memory=None, note=b""):
        return post_transfer(address_of(self.native), self.kind | mode, key, memory, note)

    def send(self, key, payload, options=0, note=b""):
        return self.post(lib.KF_SENDS | options, key, payload, note)

    def receive(self, key, into=None, options=0, note=b""):
        return self.post(lib.KF_RECEIVES | options, key, into, note)

    def take_all(self, key):
        """The payloads that have arrived whole, up to the first that has not."""
        payloads = []
        while (receive := self.receive(key)).state == lib.KF_TRANSFERRED:
            payloads.append(receive.take())
        return payloads

    def feed(self, *frames):
        """Has the mailbox read these frames or bytes. Returns the transfers that it collected."""
        stream, start, collected = b"".join(map(bytes, frames)), 0, []
        while start < len(stream) and not self.state.has_ended:
            count = lib.kf_link_send(
                self._far, ffi.from_buffer(stream) + start, len(stream) - start
            )
            assert count > 0, "the mailbox has stopped reading"
            start += count
            collected += self.mailbox.run()
        return collected

    def read(self, most=1 << 40):
        """Up to so many of the bytes that the mailbox writes."""
        pieces = []
        while most:
            self.mailbox.run()
            if (count := lib.kf_link_receive(self._far, _scratch, min(most, CHUNK))) <= 0:
                break
            pieces.append(ffi.unpack(_scratch, count))
            most -= count
        return b"".join(pieces)

    def frames(self):
        return parse(self.read())

    def die(self):
        self.sockets[1].shutdown(socket.SHUT_RDWR)
        return self.mailbox.run()


_OPTIONS = [0, lib.KF_IN_ORDER | lib.KF_UNTIL_TAKEN, lib.KF_DISPOSABLE, lib.KF_ASKS_BUFFER]
_LARGE = bytes(LARGEST_EAGER + 1)


def _may_offer_too_much(stream):
    """AddressSanitizer reports a malloc that fails, though the mailbox copes with it."""
    headers = (HEADER.unpack_from(stream, at) for at in range(len(stream) - HEADER.size + 1))
    return any(type == OFFER and 4 * CHUNK < size < 1 << 63 for type, *_, size in headers)


def feed_frames(stream):
    """The first byte chooses the channel and the cuts, and the second the calls that wait."""
    (channel, calls), stream = stream[:2].ljust(2, b"\0"), stream[2:]
    with Mailbox() as mailbox:
        peer = mailbox.peer(kind=channel % 4 % 3).connect(rings=channel & 4)
        mailbox.any.kind, options = peer.kind, _OPTIONS[calls % 4]
        # These get the tickets 3 and 4.
        sends = [peer.send(b"y", _LARGE), peer.post(lib.KF_PINGS)] if calls & 4 else []
        # A receive with no buffer, or with a wrong note, allocates what is offered.
        asks, note = (lib.KF_ASKS_BUFFER, b"") if _may_offer_too_much(stream) else (0, b"n")
        receives = [
            peer.receive(b"x", mailbox.buffer(20), options),
            mailbox.any.receive(b"x", None, options | asks),
            peer.receive(b"x", mailbox.buffer(4), options, note),
        ]
        cut = 1 + 7 * (channel >> 4)
        for turn, start in enumerate(range(0, len(stream), cut)):
            peer.feed(stream[start : start + cut])
            peer.read(0 if channel & 8 else 1 << 40)
            if calls >> 4 == turn + 1:
                (sends or receives)[calls >> 3 & 1].retract()
            if receives[1].state == lib.KF_NEEDS_BUFFER:
                number, _, size, _, _ = receives[1].arrival()
                assert size > CHUNK or receives[1].supply(number, mailbox.buffer(size))
        peer.die()
        assert peer.state.has_ended
        for receive in receives:
            if receive.state == lib.KF_TRANSFERRED:
                _, _, size, received, _ = receive.arrival()
                taken = receive.take()
                assert size == received and (isinstance(taken, int) or taken in stream)
            elif receive.state <= lib.KF_NEEDS_BUFFER:
                assert receive.arrival() is None, "it still has a message that was cut off"


def _seed(channel, calls, *frames):
    return bytes([channel, calls]) + b"".join(map(bytes, frames))


def _offer(ticket, size):
    return Frame(OFFER, ticket, size, b"x", b"n")


TARGETS = {
    "frames": (
        feed_frames,
        [
            _seed(0x12, 0x01, *(message(b"x", b"abcd", note) for note in (b"", b"m", b"n"))),
            _seed(0xF6, 0x04, *(Frame(type, 3) for type in (ASK, SKIP, CREDIT, PING, GOODBYE))),
            _seed(0x38, 0x1C, Frame(ASK, 3), Frame(PONG, 4)),
            _seed(0x32, 0x22, _offer(1, 4), data(1, b"ab"), data(1, b"cd")),
            _seed(0x71, 0x20, _offer(1, 20), _offer(2, 2), data(2, b"ab", PUSH), data(1, b"c")),
            _seed(0x32, 0x03, _offer(1, len(_LARGE)), data(1, b"a"), Frame(WITHDRAW, 1)),
        ],
    )
}
