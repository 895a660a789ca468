"""Checkpoint files and folders."""

import errno
import os
import pickle
import random
import struct
import time
import zlib
from collections import Counter, OrderedDict, deque
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kungfu as kf
from kungfu.elastic import PerRank, Sampler, State, TaskQueue
from support.states import (
    STORED,
    enter,
    read_checkpoint,
    write_checkpoint,
)

VERSION_1 = STORED / "checkpoint-version-1.kungfu"


def started(folder, **options):
    state = State(step=0, weights=np.zeros(3))
    state.checkpoint_to(folder, **options)
    return enter(state)


def train(state, steps):
    for _ in range(steps):
        state.step += 1
        state.weights += 1
        state.commit()
    return state


def numbers(folder):
    return sorted(int(path.stem.removeprefix("commit-")) for path in folder.glob("*.kungfu"))


def others(folder):
    return sorted(name for name in os.listdir(folder) if not name.endswith(".kungfu"))


def test_it_writes_at_the_interval_keeps_the_newest_and_resumes(tmp_path):
    folder = tmp_path / "made" / "with späce"
    train(started(folder, commits=2, keep=2), 1)
    (folder / "notes.txt").write_text("mine")
    (folder / ".commit-0000000002.kungfu.0123abcd.tmp").write_text("left by a crash")
    train(started(folder, commits=2, keep=2), 7)
    assert numbers(folder) == [4, 6] and others(folder) == [".lock", "notes.txt"]
    state = started(folder, commits=2, keep=2)
    assert (state.step, state.weights.tolist()) == (6, [6] * 3)
    train(state, 2).commit(checkpoint=True)
    assert numbers(folder) == [8, 9]


def test_the_interval_is_ten_minutes_or_as_given(tmp_path, monkeypatch):
    states = started(tmp_path / "a"), started(tmp_path / "b", seconds=250)
    start = time.monotonic()
    for minutes in range(1, 13):
        monkeypatch.setattr(time, "monotonic", lambda now=start + 60 * minutes + 1: now)
        for state in states:
            state.commit()
    assert (numbers(tmp_path / "a"), numbers(tmp_path / "b")) == ([10], [5, 10])


def test_a_change_to_any_byte_is_noticed(tmp_path):
    train(started(tmp_path, commits=1), 1)
    (path,) = tmp_path.glob("*.kungfu")
    whole, state = path.read_bytes(), State(step=-1)
    for place in range(len(whole)):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :],
        ):
            path.write_bytes(damaged)
            with pytest.raises(kf.KungFuError, match=r"checksum|does not begin"):
                state.load_checkpoint(path)
    assert state.step == -1


def test_a_damaged_file_falls_back_but_never_to_a_fresh_start(tmp_path, caplog):
    train(started(tmp_path, commits=1), 3)
    first, second, third = sorted(tmp_path.glob("*.kungfu"))
    third.write_bytes(third.read_bytes()[:-1])
    reader = State()
    reader.load_checkpoint(tmp_path)
    assert reader.step == 2 and third.exists() and str(third) in caplog.text
    caplog.clear()
    assert started(tmp_path).step == 2 and str(third) in caplog.text
    assert numbers(tmp_path) == [1, 2] and Path(f"{third}.damaged").exists()
    first.write_bytes(b"")
    second.write_bytes(bytes(500))
    for _ in range(2):
        with pytest.raises(kf.KungFuError, match="Every checkpoint is damaged"):
            started(tmp_path)


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    train(started(tmp_path, commits=1), 2)
    newest = max(tmp_path.iterdir())
    body = newest.read_bytes()[:8] + struct.pack("<I", 4) + b"anything"
    newest.write_bytes(body + struct.pack("<I", zlib.crc32(body)))
    with pytest.raises(kf.KungFuError, match=r"format 4.*Upgrade"):
        started(tmp_path)


def test_a_file_gets_its_name_only_once_it_is_on_disk(tmp_path, monkeypatch):
    state, seen = started(tmp_path, commits=1, keep=1), []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(numbers(tmp_path)))
    train(state, 2)
    assert seen == [[], [1], [1], [1, 2]]

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        state.commit(checkpoint=True)
    assert (numbers(tmp_path), others(tmp_path)) == ([2], [".lock"])


def test_nothing_is_unpickled_unless_that_is_allowed(tmp_path, monkeypatch):
    state = State(step=1, share=Fraction(1, 3), private=PerRank(Fraction(1, 2)))
    with pytest.raises(ValueError, match=r"'share'.*Fraction.*allow_pickle"):
        state.checkpoint_to(tmp_path)
    state.checkpoint_to(tmp_path, allow_pickle=True)
    enter(state).commit(checkpoint=True)
    reader = State(step=0)
    with pytest.raises(ValueError, match=r"'share'.*allow_pickle"):
        reader.load_checkpoint(tmp_path)
    assert reader.step == 0
    reader.load_checkpoint(tmp_path, allow_pickle=True)
    assert reader.share == Fraction(1, 3) and not hasattr(reader, "private")

    # The header's list of pickled fields only makes the refusal early.
    (path,) = tmp_path.glob("*.kungfu")
    header, data = read_checkpoint(path)
    write_checkpoint(path, header | {"pickled": {}}, data)
    monkeypatch.setattr(pickle, "Unpickler", None)
    with pytest.raises(ValueError, match="needs allow_pickle"):
        State().load_checkpoint(tmp_path)

    later = started(tmp_path / "other")
    later.share = Fraction(1, 3)
    with pytest.raises(ValueError, match="allow_pickle"):
        later.commit()


def test_mistakes_are_named(tmp_path):
    for options in ({"commits": 0}, {"keep": 0}, {"seconds": float("nan")}, {"commits": 1.5}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            State().checkpoint_to(tmp_path, **options)
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        State().load_checkpoint(tmp_path)
    with pytest.raises(OSError, match="need a folder"):
        State().checkpoint_to(__file__)
    with pytest.raises(ValueError, match="checkpoint_to"):
        State().commit(checkpoint=True)
    with pytest.raises(kf.KungFuError, match="too late"):
        enter(State()).checkpoint_to(tmp_path)
    outside = State()
    outside.checkpoint_to(tmp_path, commits=1)
    with pytest.raises(kf.KungFuError, match="has not resumed"):
        outside.commit()


def values_of_version_1():
    return [
        [None, True, -3, 2**70, 0.5, 1j, "é", b"\0", np.float32(2), (1,), {(1, 2): {}}],
        [{1}, frozenset([2]), deque([1], 2), Counter("aab"), OrderedDict(b=1, a=2)],
        [np.arange(6).reshape(2, 3), np.ones(2, ml_dtypes.bfloat16), np.zeros((0, 2))],
    ]


def data_of_version_1():
    return {"sampler": Sampler(10, global_batch=4), "queue": TaskQueue(["ab", "cde"])}


def test_version_1_opens_for_ever():
    """The file was written by the first release. It must never be made anew."""
    import torch

    model = torch.nn.Linear(2, 1)
    state = State(model=model, replica=PerRank(0, inherit=True), **data_of_version_1())
    state.load_checkpoint(VERSION_1)
    assert (state.step, state.replica, repr(state.values)) == (1, 7, repr(values_of_version_1()))
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 2]], [3])
    assert (state.tensor.dtype, state.tensor.tolist()) == (torch.bfloat16, [1.5, 2])
    generators = random.Random(1), np.random.Generator(np.random.PCG64(1))
    assert [x.random() for x in state.generators] == [x.random() for x in generators]
    assert list(state.sampler.steps()) == [[8, 5, 1, 0], [7, 2]]
    assert list(state.queue.steps(list)) == list("bcde")
