"""The sampler and the task queue, in one process. Real changes are in test_training."""

from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kungfu as kf
from kungfu.elastic import Sampler, State, TaskQueue
from support.states import (
    roll_back,
)


@pytest.fixture
def place(monkeypatch):
    place = SimpleNamespace(rank=0, size=1)
    monkeypatch.setattr(kf, "rank", lambda: place.rank)
    monkeypatch.setattr(kf, "size", lambda: place.size)
    return place


class ReadsAllAhead:
    def __init__(self, sampler, load=np.array):
        self.batch_sampler, self.load = sampler, load

    def __iter__(self):
        return iter([self.load(indices) for indices in self.batch_sampler])


@pytest.mark.parametrize("kind", ["global_batch", "local_batch"])
def test_an_epoch_holds_each_sample_once_at_any_sizes(place, kind):
    random = np.random.default_rng(0)
    for _ in range(60):
        length, batch = int(random.integers(40)), int(random.integers(1, 7))
        options = {
            kind: batch,
            "shuffle": random.random() < 0.7,
            "drop_last": random.random() < 0.3,
        }
        saved, seen, stride = Sampler(length, **options).state_dict(), [], 0
        while not saved["epoch"]:
            place.size, shares, mean = int(random.integers(1, 6)), [], 0
            for rank in range(place.size):
                place.rank, sampler = rank, Sampler(length, **options)
                sampler.load_state_dict(saved)
                if (share := next(sampler.steps(ReadsAllAhead(sampler)), None)) is not None:
                    assert share.tolist() == sampler.indices
                    shares.append(sampler.indices)
                    mean += share.sum() / max(len(share), 1) * sampler.weight / place.size
            stride = batch if kind == "global_batch" else batch * place.size
            if step := [index for share in shares for index in share]:
                assert len(step) == sampler.total == min(stride, length - len(seen))
                assert max(map(len, shares)) - min(map(len, shares)) <= 1
                assert mean == pytest.approx(np.mean(step))
            saved, seen = sampler.state_dict(), seen + step
        assert len(set(seen)) == len(seen) and set(seen) <= set(range(length))
        assert length - len(seen) < (stride if options["drop_last"] else 1)


def test_a_loop_follows_a_resize_or_a_rollback_under_it(place):
    sampler = Sampler(9, local_batch=2, shuffle=False)
    state, seen = State(sampler=sampler), []
    for batch in sampler.steps(ReadsAllAhead(sampler)):
        seen.append(batch.tolist())
        if len(seen) == 1:
            state.commit()
        elif len(seen) == 2:
            roll_back(state)
        elif len(seen) == 3:
            place.size = 2
    assert seen == [[0, 1], [2, 3], [2, 3], [4, 6], [8]]
    assert (sampler.epoch, sampler.position, len(sampler)) == (1, 0, 3)


def test_epochs_and_seeds_differ_and_the_present_epoch_is_not_restarted(place):
    sampler = Sampler(range(30), global_batch=30)
    orders = [*sampler.steps(), *sampler.steps(), *Sampler(30, global_batch=30, seed=1).steps()]
    assert len(set(map(tuple, orders))) == 3
    sampler.set_epoch(0)
    assert next(sampler.steps()) == orders[0]
    sampler.set_epoch(0)
    assert sampler.position == 30


def test_a_rank_with_no_share_gets_a_batch_of_no_rows(place):
    place.rank, place.size = 1, 2
    pair = namedtuple("Pair", "x name")

    def batch_of(load):
        sampler = Sampler(1, global_batch=2)
        (batch,) = sampler.steps(ReadsAllAhead(sampler, lambda _: load))
        assert (sampler.weight, sampler.indices) == (0, [])
        return batch

    (x, name), rest = batch_of([pair(np.ones((1, 3)), ["a"]), {"y": np.ones(1)}])
    assert (x.shape, name, rest["y"].shape) == ((0, 3), [], (0,))
    assert batch_of(np.ones((3, 1))) is batch_of([object()]) is None


def test_loaders_that_would_repeat_or_lose_samples_are_refused(place):
    def fails(match, make):
        sampler = Sampler(6, global_batch=2)
        with pytest.raises(ValueError, match=match):
            list(sampler.steps(make(sampler)))

    fails("no `sampler=`", lambda sampler: SimpleNamespace(sampler=sampler, batch_size=2))
    fails("in_order", lambda sampler: SimpleNamespace(in_order=False))
    fails("one batch for each", lambda sampler: [1, 2, 3])
    fails("one batch for each", lambda sampler: list(sampler)[1:])
    fails("more batches", lambda sampler: [index for batch in sampler for index in batch])
    sampler = Sampler(6, global_batch=2)
    once = iter(sampler)
    with pytest.raises(ValueError, match="made anew"):
        for _ in sampler.steps(once):
            place.size = 2
    state = State(sampler=Sampler(6, global_batch=2))
    next(iter(state.sampler))
    with pytest.raises(ValueError, match=r"sampler\.steps"):
        state.commit()


def test_bad_arguments_and_states_are_named(place):
    for options in ({}, {"global_batch": 1, "local_batch": 1}, {"local_batch": 0}):
        with pytest.raises(ValueError, match="local_batch"):
            Sampler(5, **options)
    with pytest.raises(TypeError, match="no length"):
        Sampler(iter([]), global_batch=1)
    sampler = Sampler(5, global_batch=1)
    Sampler(6, global_batch=1).load_state_dict(sampler.state_dict())
    next(sampler.steps())
    with pytest.raises(ValueError, match=r"5 samples.*has 6"):
        Sampler(6, global_batch=1).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="Upgrade"):
        sampler.load_state_dict(sampler.state_dict() | {"version": 2})
    with pytest.raises(ValueError, match="TaskQueue's state_dict"):
        TaskQueue([]).load_state_dict(sampler.state_dict())
    with pytest.raises(TypeError, match="same order"):
        TaskQueue({"a", "b"})
    saved = TaskQueue(["/here/a", "/here/b"]).state_dict()
    TaskQueue([Path("/there/a"), Path("/there/b")]).load_state_dict(saved)
    with pytest.raises(ValueError, match="sort what glob"):
        TaskQueue(["/here/b", "/here/a"]).load_state_dict(saved)


@pytest.mark.parametrize("read", [list, iter])
def test_a_queue_resumes_within_a_task(read):
    tasks = ["abc", "", "d", "efgh"]
    for done in range(9):
        queue, other = TaskQueue(tasks, shuffle=True), TaskQueue(tasks)
        seen = [item for _, item in zip(range(done), queue.steps(read), strict=False)]
        other.load_state_dict(queue.state_dict())
        assert sorted([*seen, *other.steps(read)]) == list("abcdefgh") and other.epoch == 1
    queue = TaskQueue(["abc"])
    next(queue.steps(read))
    with pytest.raises(ValueError, match="now has fewer"):
        next(queue.steps(lambda task: read("")))
