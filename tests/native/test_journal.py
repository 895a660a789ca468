"""The journal's writer in C against its reader in Python."""

import os
import threading

import pytest

from kungfu.native import Journal, Note
from kungfu.native._journal_file import FORMAT, SHORT_RING, TRACKS, JournalFile, create


@pytest.fixture
def journal():
    journal = Journal("", is_precise=True)
    yield journal
    journal._memory.close()
    os.close(journal.file.descriptor)


def test_the_oldest_open_call_is_shown_in_whatever_order_calls_end(journal):
    recorder = journal.recorder("world", is_collective=True)
    notes = {label: Note(recorder, label) for label in "abcd"}
    for ending, oldest in ["ba", "ac", "dc"]:
        notes.pop(ending).end(has_failed=ending == "a")
        track = journal.file.tracks()[0]
        assert (track.oldest.label, track.open, track.begun) == (oldest, len(notes), 4)
    entries, lost = journal.file.take_entries()
    assert [(e.label, e.state) for e in entries] == [("b", "done"), ("a", "failed"), ("d", "done")]
    assert lost == 0 and journal.file.take_entries() == ([], 0)


def test_a_reader_that_is_overtaken_counts_what_it_lost_and_takes_nothing_torn(journal):
    recorder, total = journal.recorder("world", is_collective=True), 20_000

    def write():
        for number in range(total):
            Note(recorder, str(number)).end(has_failed=False)

    (writer := threading.Thread(target=write)).start()
    numbers, lost = [], 0
    while len(numbers) + lost < total:
        entries, more = journal.file.take_entries()
        numbers, lost = numbers + [int(entry.label) for entry in entries], lost + more
    writer.join()
    assert numbers == sorted(set(numbers)) and numbers[-1] == total - 1
    assert len(numbers) + lost == total


def test_long_text_is_cut_and_tracks_are_reused(journal):
    recorders = [journal.recorder(f"group {n}", is_collective=True) for n in range(TRACKS + 1)]
    assert [bool(recorder) for recorder in recorders] == [True] * TRACKS + [False]
    journal.release(recorders[5])
    Note(journal.recorder("later", is_collective=True), "\0" + "é" * 99).end(has_failed=False)
    assert journal.file.tracks()[5].group == "later"
    assert journal.file.take_entries()[0][0].label == "\\0" + "é" * 29 + "..."


def test_an_offer_is_taken_once_and_only_if_it_leads_to_the_right_file():
    offered = create(SHORT_RING)
    inode, path = os.fstat(offered).st_ino, f"/proc/self/fd/{offered}"
    offers = [f"{FORMAT}:{inode + 1}:{path}", f"{FORMAT + 1}:{inode}:{path}", "nonsense"]
    offers += [f"{FORMAT}:{inode}:{path}"] * 2
    journals = [Journal(offer, is_precise=False) for offer in offers]
    for number, each in enumerate(journals):
        each.tell(rank=number)
    assert JournalFile(offered).header()["rank"] == 3
    for each in journals:
        each._memory.close()
        os.close(each.file.descriptor)
    os.close(offered)
