"""The journal's writer in C against its reader in Python."""

import os
import threading
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import kungfu as kf
from kungfu.native import Journal, address_of, journal_file, journal_label, record_call
from kungfu.native.journal_file import (
    ENTRY,
    FORMAT,
    HEADER_BYTES,
    JOURNAL_NAME,
    SHORT_RING,
    TRACK,
    TRACKS,
    JournalFile,
    create_journal,
)
from support.jobs import ranks, report


def record(recorder, label):
    return record_call((address_of(recorder), recorder), journal_label(label))


@pytest.fixture
def journal():
    journal = Journal("", is_precise=True)
    yield journal
    os.close(journal.file.descriptor)


def test_the_oldest_open_call_is_shown_in_whatever_order_calls_end(journal):
    recorder = journal.recorder("world", is_collective=True)
    notes = {label: record(recorder, label) for label in "abcd"}
    for ending, oldest in ["ba", "ac", "dc"]:
        notes.pop(ending).end(ending == "a")
        track = journal.file.tracks()[0]
        assert (track.oldest.label, track.open, track.begun) == (oldest, len(notes), 4)
    entries, lost = journal.file.take_entries()
    assert [(e.label, e.state) for e in entries] == [("b", "done"), ("a", "failed"), ("d", "done")]
    assert lost == 0 and journal.file.take_entries() == ([], 0)


def test_a_reader_that_is_overtaken_counts_what_it_lost_and_takes_nothing_torn(journal):
    recorder, total = journal.recorder("world", is_collective=True), 20_000

    def write():
        for number in range(total):
            record(recorder, str(number)).end(False)

    (writer := threading.Thread(target=write)).start()
    numbers, lost = [], 0
    while len(numbers) + lost < total:
        entries, more = journal.file.take_entries()
        numbers, lost = numbers + [int(entry.label) for entry in entries], lost + more
    writer.join()
    assert numbers == sorted(set(numbers)) and numbers[-1] == total - 1
    assert len(numbers) + lost == total


@pytest.mark.slow
def test_no_entry_mixes_two_calls_of_a_busy_rank(monkeypatch):
    with ranks(calls_until_killed, [0]) as (rank,):
        path = rank.await_report("joined")["journal"]
        with open(path, "rb") as file:
            reader, seen, deadline = JournalFile(file.fileno()), set(), time.monotonic() + 60
            monkeypatch.setattr(journal_file, "TRACKS", 1)  # Reads are then ten times as many.
            for turn in count():
                entries = [reader.tracks()[0].oldest]
                entries += [] if turn % 1000 else reader.take_entries()[0]
                seen |= {(entry.label, entry.name) for entry in entries if entry}
                if turn > 400_000 and (seen >= CALLS or time.monotonic() > deadline):
                    break
    assert seen == CALLS


CALLS = {
    ("all_reduce float32[1]", ""),
    ("broadcast uint8[10, 1, 1, 1, 1, 1, 1, 1]", ""),
    ("barrier", "n" * 90),
}


def calls_until_killed():
    kf.init()
    descriptors = Path(f"/proc/{os.getpid()}/fd").iterdir()
    report(
        "joined", journal=next(str(d) for d in descriptors if JOURNAL_NAME in os.path.realpath(d))
    )
    x, y = np.ones(1, "float32"), np.ones((10,) + (1,) * 7, "uint8")
    while True:
        for _ in range(200):
            kf.all_reduce(x)
            kf.broadcast(y)
        kf.barrier(name="n" * 90)


def test_an_entry_is_taken_only_if_every_store_to_it_is_visible(journal):
    """On aarch64, a reader may see any part of an entry before any other."""
    recorder, file = journal.recorder("world", is_collective=True), journal.file
    versions = []
    for number in range(SHORT_RING + 1):
        record(recorder, f"call {number} " * 9).end(bool(number))
        versions.append(os.pread(file.descriptor, ENTRY.size, file.ring_offset(0)))
    old, new = versions[0], versions[-1]
    for start in range(0, len(new), 4):
        mixed = new[:start] + old[start : start + 4] + new[start + 4 :]
        for entry in (mixed, old):
            os.pwrite(file.descriptor, entry, file.ring_offset(0))
            entries, _ = JournalFile(file.descriptor).take_entries()
            assert len(entries) == SHORT_RING - (entry != new)


def test_an_open_call_that_is_half_written_is_not_shown(journal):
    recorder, file = journal.recorder("world", is_collective=True), journal.file
    versions = []
    for letter in "ab":
        note = record(recorder, letter * 60)
        versions.append(os.pread(file.descriptor, TRACK.size, HEADER_BYTES))
        note.end(False)
    shown = set()
    for cut in range(TRACK.size + 1):
        os.pwrite(file.descriptor, versions[1][:cut] + versions[0][cut:], HEADER_BYTES)
        shown.add((oldest := file.tracks()[0].oldest) and oldest.label)
    assert shown == {"a" * 60, None, "b" * 60}


def test_long_text_is_cut_and_tracks_are_reused(journal):
    recorders = [journal.recorder(f"group {n}", is_collective=True) for n in range(TRACKS + 1)]
    assert [bool(recorder) for recorder in recorders] == [True] * TRACKS + [False]
    journal.release(recorders[5])
    record(journal.recorder("later", is_collective=True), "\0" + "é" * 99).end(False)
    assert journal.file.tracks()[5].group == "later"
    assert journal.file.take_entries()[0][0].label == "\\0" + "é" * 29 + "..."


def test_an_offer_is_taken_once_and_only_if_it_leads_to_the_right_file():
    offered = create_journal(SHORT_RING)
    inode, path = os.fstat(offered).st_ino, f"/proc/self/fd/{offered}"
    offers = [f"{FORMAT}:{inode + 1}:{path}", f"{FORMAT + 1}:{inode}:{path}", "nonsense"]
    offers += [f"{FORMAT}:{inode}:{path}"] * 2
    journals = [Journal(offer, is_precise=False) for offer in offers]
    for number, each in enumerate(journals):
        each.update_header(rank=number)
    assert JournalFile(offered).header()["rank"] == 3
    for each in journals:
        os.close(each.file.descriptor)
    os.close(offered)
