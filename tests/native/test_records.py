"""The record layer of resumable links, with no I/O."""

import errno
import random

import pytest

from kungfu.native import ffi, lib
from support.fuzz_records import END, LONGEST, WIDEST, WINDOW, End, Pair, crc32c, record


def crc_by_bits(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_the_checksum_is_crc32c():
    # RFC 3720, appendix B.4.
    assert (crc32c(bytes(32)), crc32c(bytes(range(32)))) == (0x8A9136AA, 0x46DD794E)
    data = random.Random(0).randbytes(10_000)
    for size in [*range(20), 3071, 3072, 3073, 6151, 9999]:
        for part in (data[:size], data[1 : 1 + size]):
            assert crc32c(part) == lib.kf_crc32c(part, size, True) == crc_by_bits(part)
            copy, cut = ffi.new("char[]", size + 1), size // 3
            first = lib.kf_crc32c_onward(0, ffi.NULL, part, cut)
            assert lib.kf_crc32c_onward(first, copy + 1, part[cut:], size - cut) == crc32c(part)
            assert ffi.unpack(copy, size + 1) == b"\0" + part[cut:] + bytes(cut)
            end = End(1 << 16, 1 << 14)
            assert end.send(part) == size
            end.write()
            assert end.wire == (record(0, 0, part) if size else b"")


@pytest.mark.parametrize("seed", range(12))
def test_every_byte_arrives_once_and_in_order_through_resets_and_damage(seed):
    choose = random.Random(seed)
    window, longest = choose.choice([(WINDOW, LONGEST), (1 << 16, 1 << 14), (1 << 15, 64)])
    pair = Pair(window, longest, 1 + 7 * (seed % 2))
    actions = ["send", "write", "read", "consume", "damage", "reset", "shrink"]
    for _ in range(40):
        # Phases differ, so that rings fill, drain and wrap.
        weights = [*(choose.choice([1, 30, 100]) for _ in range(4)), 2, 1, 5]
        for action in choose.choices(actions, weights, k=200):
            amount = choose.randint(1, choose.choice([5, longest, 4 * longest]))
            pair.step(choose.randrange(2), action, amount)
    pair.settle()
    assert pair.bad_records and pair.restarts > pair.bad_records
    assert all(end.consumed for end in pair.ends)


def test_no_changed_bit_is_offered():
    first, second = record(0, 0, b"good"), record(4, 0, b"never seen")
    for bit in range(8 * len(second)):
        wire, end = bytearray(first + second), End()
        wire[len(first) + bit // 8] ^= 1 << bit % 8
        assert not end.read(wire)
        end.consume()
        assert end.consumed == b"good"


@pytest.mark.parametrize(
    "wire",
    [
        record(1, 0, b"a gap"),
        record(0, 0, b"twice") * 2,
        record(0, 1),
        record(0, 0, bytes(LONGEST + 1)),
        record(0, 0, flags=2),
        record(0, 0, b"data in the end", flags=END),
        record(0, 0, flags=END) + record(0, 0, b"data after the end"),
        b"".join(record(at, 0, bytes(LONGEST)) for at in range(0, WIDEST + 1, LONGEST)),
    ],
    ids=range(8),
)
def test_a_record_against_the_rules_is_refused_despite_its_checksums(wire):
    end, wire = End(), bytearray(wire)
    while end.read(wire):
        assert wire


def test_an_acknowledgement_passes_a_full_window_of_unread_data():
    pair = Pair()
    for side in (0, 1):
        while pair.ends[side].state.room:
            pair.step(side, "send", LONGEST)
            pair.step(side, "write", WINDOW)
    near, far = pair.ends
    assert len(near.sent) == WINDOW and not near.send(b"more")
    while near.wire:
        assert far.read(near.wire)
    far.consume()
    far.write()
    while far.wire:
        assert near.read(far.wire)
    assert (near.state.room, near.consumed) == (WINDOW, b"")


def test_a_wide_window_is_bounded_and_its_memory_is_given_back():
    pair = Pair(WINDOW, LONGEST, 1000)
    near, far = pair.ends
    while near.send(bytes(LONGEST)):
        near.write()
    while near.wire:
        assert far.read(near.wire)
    assert len(near.sent) == WIDEST <= min(end.state.memory for end in pair.ends)
    pair.settle()
    for side, end in enumerate(pair.ends):
        pair.step(side, "shrink", 0)
        assert end.state.memory < WINDOW


def test_the_end_follows_the_data_and_is_sent_again():
    pair = Pair()
    near, far = pair.ends
    for action in ("send", "end", "write", "write", "reset"):
        pair.step(0, action, 100)
    assert not far.state.peer_has_ended and not near.send(b"late")
    pair.settle()
    assert far.state.peer_has_ended and len(far.consumed) == 100


def test_a_restart_from_an_impossible_offset_is_refused():
    end = End()
    end.send(bytes(100))
    end.write()
    assert end.read(bytearray(record(0, 40)))
    results = [lib.kf_records_restart(end.records, offset) for offset in (39, 101, 70)]
    assert results == [-errno.EPROTO, -errno.EPROTO, 0]
