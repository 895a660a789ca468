"""Fuzz targets for files, and for records that other processes write."""

import json
import math
import os
import struct
import tempfile
from contextlib import ExitStack, suppress

import msgpack

from kungfu.cluster import StoreError
from kungfu.cluster.hosts import ProcessIdentity
from kungfu.cluster.membership import JobPolicy, JobRecord
from kungfu.cluster.rendezvous import RankClaim, RendezvousRound, exited_ranks
from kungfu.collective import STRATEGY_NAMES, Collective, Tuning
from kungfu.collective.operations import parse_scatter_header
from kungfu.collective.p2p import ReceiveBuffer, parse_note
from kungfu.native import Journal, KungFuError, address_of, journal_label, record_call
from kungfu.native.journal_file import ENTRY, HEADER_BYTES, RINGS_OFFSET, TRACK, JournalFile


def feed_journal(data):
    """As the header, as a call's label, and as steps of 3 bytes that each change a byte."""
    journal, label = Journal("", is_precise=False), data.decode(errors="replace")
    descriptor, labels = journal.file.descriptor, {"first", "open"}
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.callback(journal._memory.close)
        native = journal.recorder("world", is_collective=True)
        recorder = address_of(native), native
        for text in ("first", label):
            record_call(recorder, journal_label(text)).end(False)
        labels |= {entry.label for entry in journal.file.take_entries()[0]}
        stack.callback(record_call(recorder, journal_label("open")).end, False)
        os.pwrite(descriptor, data[:HEADER_BYTES], 0)
        for place, byte in struct.iter_unpack("=H1s", data[: len(data) // 3 * 3]):
            start, size = (
                (RINGS_OFFSET, 2 * ENTRY.size) if place & 1 else (HEADER_BYTES, TRACK.size)
            )
            os.pwrite(descriptor, byte, start + place // 2 % size)
        look = JournalFile(descriptor).read_updates()
    json.dumps(look)
    shown = look["entries"] + [group[-1] for group in look["groups"] if group[-1]]
    assert {entry.label for entry in shown} <= labels and look["lost"] >= 0


def feed_tuning(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        try:
            tuning = Tuning.load(file.name)
        except ValueError as error:
            assert "kungfu-bench --tune" in str(error)
        else:
            *thresholds, _ = vars(tuning).values()
            assert all(type(value) is int and value >= 0 for value in thresholds)
            assert tuning.strategy_for(Collective.REDUCE, 4).name in STRATEGY_NAMES


def spell_note(dtype, itemsize, shape, is_tensor=False, rank=1, text=b"", sort=0):
    """As collective/p2p/_notes.py describes it, without the encoder."""
    array = struct.pack(f"<BB{len(shape)}QI", sort, len(shape), *shape, itemsize)
    return array + dtype + b"\0" + struct.pack("<?I", is_tensor, rank) + text


def feed_note(data):
    """Whatever a note says, its array is plain bytes of the length that will arrive."""
    sizes = {0, 8}
    with suppress(IndexError, struct.error):
        # Its own size too, or few notes would get as far as their dtype.
        sizes.add(math.prod(struct.unpack_from(f"<xx{data[1]}QI", data)) % (1 << 24))
    for nbytes in sizes:
        # An unknown dtype, or an impossible size, raises as it would in NumPy.
        with suppress(KungFuError, TypeError, ValueError, MemoryError):
            note, target = parse_note(data, nbytes, 2), ReceiveBuffer(None)
            assert note.rank in (0, 1) and target.allocate(note)[2] == nbytes
            assert target.result().nbytes == nbytes
            assert not getattr(target.result().dtype, "hasobject", False)


def feed_scatter_header(data):
    # An unknown dtype raises as it would in NumPy.
    with suppress(KungFuError, TypeError):
        dtype, shape, _ = parse_scatter_header(data, 2)
        assert shape[0] == 2 and min(shape) >= 0 and dtype.itemsize >= 0


def feed_store_record(data):
    for kind in (RendezvousRound, RankClaim):
        assert isinstance(kind.decode(data), kind | None)
    exited_ranks(data, None, _PROCESS)
    with suppress(StoreError):
        JobRecord.decode(data)


_PROCESS = ProcessIdentity("host", 1, 2, "pids", "network")
_TUNING = {"format": "kungfu-tuning", "version": 2, "thresholds": {"ring_block_bytes": 1}}
TARGETS = {
    "journal": (feed_journal, [b'{"format": 2, "pid": 1}', b"\0\0\x09\x01\0\x07"]),
    "tuning": (
        feed_tuning,
        [json.dumps(_TUNING | {"strategies": [["reduce", 0, 9, "RING"]]}).encode()],
    ),
    "note": (
        feed_note,
        [
            spell_note(b"float32", 4, [2, 1], is_tensor=True),
            spell_note(b'[{"a": ["S2", [2]]}, [0], 8]', 8, [9000], text=b"text"),
            spell_note(b'[{"a": "O"}, [0], 8]', 8, []),
            spell_note(b"O", 8, [1]),
            spell_note(b"uint8", 1, [0, 2**64 - 1]),
        ],
    ),
    "scatter_header": (
        feed_scatter_header,
        [msgpack.packb([name, [2, 3], False]) for name in ("float32", '{"a": ["S2", [2]]}', "O")],
    ),
    "store_record": (
        feed_store_record,
        [
            RendezvousRound(_PROCESS, "token", 0, 2, "fingerprint").encode(),
            json.dumps([[_PROCESS, [0, 1]]]).encode(),
            JobRecord("token", JobPolicy(), 2).encode(),
        ],
    ),
}
