"""Fuzz targets for the record layer of links. They do no I/O: bytes are carried by hand."""

import errno
import random
import struct

from kungfu.native import ffi, lib

WINDOW, LONGEST = 1024, 128
WIDEST = lib.KF_MOST_WIDENING * WINDOW
# Offset, acknowledgement, length, flags and the payload's CRC. Then the CRC of those.
FIELDS = struct.Struct("<QQIII")
END = 1


def record(offset, acknowledged, payload=b"", flags=0, length=None):
    length = len(payload) if length is None else length
    fields = FIELDS.pack(offset, acknowledged, length, flags, crc32c(payload))
    return fields + struct.pack("<I", crc32c(fields)) + payload


def crc32c(data):
    return lib.kf_crc32c(data, len(data), False)


class End:
    """One end, with what it has been given and has given out, and its bytes on the wire."""

    def __init__(self, window=WINDOW, longest=LONGEST, widening=1):
        self.records = ffi.gc(lib.kf_records_new(window, longest, True), lib.kf_records_free)
        lib.kf_records_widen(self.records, widening * window)
        self.most_memory = 3 * widening * window + 4 * (longest + lib.KF_RECORD_HEADER_BYTES)
        self.sent, self.consumed, self.wire = bytearray(), bytearray(), bytearray()

    @property
    def state(self):
        state = lib.kf_records_look(self.records)
        assert state.memory <= self.most_memory
        return state

    def send(self, data):
        taken = lib.kf_records_append(self.records, data, len(data))
        assert 0 <= taken <= len(data)
        self.sent += data[:taken]
        return taken

    def write(self, most=1 << 30):
        pieces = ffi.new("kf_piece[2]")
        if size := lib.kf_records_output(self.records, pieces):
            data = b"".join(ffi.unpack(piece.data, piece.size) for piece in pieces)
            assert len(data) == size
            self.wire += data[:most]
            lib.kf_records_written(self.records, min(most, size))
        return size

    def read(self, wire, most=1 << 30):
        """Takes bytes off the front of `wire`. Returns whether they were good."""
        size = ffi.new("uint64_t *")
        space = lib.kf_records_space(self.records, size)
        assert size[0] > 0, "the receiver must always be able to read on"
        count = min(size[0], most, len(wire))
        ffi.memmove(space, bytes(wire[:count]), count)
        del wire[:count]
        result = lib.kf_records_filled(self.records, count)
        assert result in (0, -errno.EBADMSG)
        return result == 0

    def consume(self, most=1 << 30):
        ready = lib.kf_records_peek(self.records)
        self.consumed += ffi.unpack(ready.data, count := min(most, ready.size))
        lib.kf_records_consume(self.records, count)
        return count


class Pair:
    """Two ends, which restart as a router would after a reset or a bad record."""

    def __init__(self, *sizes):
        self.ends = End(*sizes), End(*sizes)
        self.restarts = self.bad_records = 0
        self._is_damaged = False
        self._payloads = random.Random(0)

    def step(self, side, action, amount):
        end, other = self.ends[side], self.ends[1 - side]
        if action == "send":
            end.send(self._payloads.randbytes(amount))
        elif action == "write":
            end.write(amount)
        elif action == "read":
            self._read(end, other, amount)
        elif action == "consume":
            before = len(end.consumed)
            end.consume(amount)
            assert end.consumed[before:] == other.sent[before : len(end.consumed)]
        elif action == "damage" and end.wire:
            end.wire[amount // 8 % len(end.wire)] ^= 1 << amount % 8
            self._is_damaged = True
        elif action == "reset":
            self.restart()
        elif action == "shrink":
            lib.kf_records_shrink(end.records)
        elif action == "end":
            lib.kf_records_end(end.records)
        assert end.state.delivered <= other.state.received <= end.state.appended

    def restart(self):
        self.restarts, self._is_damaged = self.restarts + 1, False
        for end, other in (self.ends, self.ends[::-1]):
            end.wire.clear()
            assert lib.kf_records_restart(end.records, other.state.received) == 0

    def settle(self):
        """With no more faults, all arrives, and both ends have room again."""
        has_moved = True
        while has_moved:
            has_moved = False
            for end, other in (self.ends, self.ends[::-1]):
                has_moved |= bool(end.write() + len(other.wire) + end.consume())
                self._read(end, other, 1 << 30)
        for end, other in (self.ends, self.ends[::-1]):
            assert end.consumed == other.sent
            assert end.state.room or end.state.peer_has_ended or other.state.peer_has_ended

    def _read(self, end, other, amount):
        if not end.read(other.wire, amount):
            assert self._is_damaged, "a good record was refused"
            self.bad_records += 1
            self.restart()


_ACTIONS = [*["send", "write", "read"] * 4, "consume", "shrink", "damage", "reset"]


def feed_record_pair(data):
    """Steps of 2 bytes: who does what, and how much of it."""
    pair = Pair(WINDOW, LONGEST, 1 + len(data) % 2)
    for choice, amount in zip(data[::2], data[1::2], strict=False):
        pair.step(choice & 1, "end" if choice >= 254 else _ACTIONS[choice >> 1 & 15], 1 + amount)
    pair.settle()


def feed_records(data):
    """Once as it is, and once as fields, 5 bytes to a record, behind valid checksums."""
    signed, offset = bytearray(), 0
    for shift, acknowledged, length, flags, kept in zip(*[iter(data)] * 5, strict=False):
        claimed = length << 24 if flags == 255 else length
        at = (offset - shift) % 2**64
        signed += record(at, acknowledged, bytes(length - kept % (1 + length)), flags, claimed)
        offset += length
    for wire in (bytearray(data), signed):
        end = End(widening=lib.KF_MOST_WIDENING)
        end.send(bytes(100))
        end.write()
        while wire and end.read(wire, 1 + len(wire) % 200):
            end.consume(len(wire) % 50)
            end.write()
        state = end.state
        assert state.received - state.consumed <= WIDEST and state.delivered <= state.appended
        assert lib.kf_records_restart(end.records, data[0] if data else 0) in (0, -errno.EPROTO)
        end.write()


TARGETS = {
    "record_pair": (
        feed_record_pair,
        [b"\x00\xff\x02\x30\x1c\x07\x05\xff\x02\xff\x05\xff\x19\x09"],
    ),
    "records": (
        feed_records,
        [record(0, 0, b"abc") + record(3, 9, flags=END), b"\0\0\x80\0\0" * 10],
    ),
}
