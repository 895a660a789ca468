"""State's snapshots and hand-overs, with no change of membership."""

import copy
import itertools
import random
import threading
import tracemalloc
from collections import Counter, OrderedDict, deque, namedtuple
from fractions import Fraction
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import kungfu as kf
from kungfu.elastic import PerRank, State
from support import jobs
from support.states import (
    begin_membership,
    commit_number,
    roll_back,
    sync,
)


class Meter:
    def __init__(self, start=0.0):
        self.sums, self.history = np.full(3, start), [start]

    def state_dict(self):
        return {"sums": self.sums, "history": self.history}

    def load_state_dict(self, state):
        self.sums = state["sums"]
        self.history.clear()
        self.history.extend(state["history"])


def plain_values():
    return {
        "numbers": [None, True, 3, -(2**63), 2**63, 2**200, 0.1, 1j, np.float32(2), Fraction(1, 3)],
        "texts": ("é\udc80", b"\0", bytearray(b"ab"), np.str_("x")),
        "keys": {(1, 2): [], 5: {}, None: ()},
        "others": [{1}, deque([1], 2), Counter("aab"), OrderedDict(b=1, a=2), range(3)],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.array(1.5),
            np.zeros((0, 2)),
            np.ones(2, ml_dtypes.bfloat16),
            np.array(["ab", "c"]),
            np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
            np.array(["2020-01-01"], "M8[D]"),
            np.array([{}, None], object),
            np.ma.array([1, 2], mask=[0, 1]),
        ],
    }


def test_a_rollback_is_in_place_whatever_the_script_did_meanwhile():
    weights, data, meter, history = np.arange(4.0), np.full((2, 4), 9.0), Meter(), [1.0]
    pair = namedtuple("Pair", "a b")  # Local, so that it cannot be pickled.
    with pytest.raises(TypeError, match="'pair'"):
        State(pair=pair(1, 2))
    box, ring = SimpleNamespace(x=np.ones(2)), []
    ring.append(ring)
    inner = box.x
    state = State(step=0, weights=weights, best=np.zeros(4), row=np.ones(4), box=box, ring=ring)
    state.nested = {"meters": [meter], "history": history}
    state.commit()
    for _ in range(2):
        state.step, state.extra = 7, 1
        weights += 1
        inner += 1
        state.best, state.row = weights, data[0]
        meter.sums += 1
        meter.history.append(5)
        history.append(2.0)
        del state.nested["meters"]
        roll_back(state)
        assert (state.step, commit_number(state), hasattr(state, "extra")) == (0, 1, False)
        assert state.weights is weights and weights.tolist() == [0, 1, 2, 3]
        assert state.best.tolist() == [0] * 4 and state.row.tolist() == [1] * 4
        assert (data == 9).all()
        assert state.nested["meters"] == [meter] and state.nested["history"] is history
        assert (meter.sums.tolist(), meter.history, history) == ([0, 0, 0], [0], [1.0])
        assert state.box.x is inner and inner.tolist() == [1, 1]
        assert state.ring[0] is state.ring


def test_random_generators_replay():
    generators = random.Random(1), np.random.default_rng(1), np.random.RandomState(1)
    state = State(generators=PerRank(generators))
    state.commit()
    drawn = [each.random() for each in generators]
    roll_back(state)
    assert [each.random() for each in generators] == drawn


def test_a_commit_that_fails_is_never_half_of_one(monkeypatch):
    state, copy = State(a=np.zeros(3), b=np.zeros(3), own=PerRank(np.zeros(3))), np.copyto
    arrays = state.a, state.b, state.own
    state.commit()

    def commit_with(fails):
        """Returns what a rollback then gives."""
        calls = itertools.count()

        def interrupted(*args):
            if fails(next(calls)):
                raise KeyboardInterrupt
            copy(*args)

        for array in arrays:
            array += 1
        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, TypeError)):
            patch.setattr(np, "copyto", interrupted)
            state.commit()
        for array in arrays:
            array.fill(-1)
        roll_back(state)
        return commit_number(state) - 1, *{x for array in arrays for x in array}

    for call in range(3):
        assert commit_with(call.__eq__) == (call + 1, call + 1)
    state.lock = threading.Lock()
    assert commit_with(lambda _: False) == (3, 3)
    with pytest.raises(kf.KungFuError, match="last commit failed"):
        commit_with(lambda call: call > 0)


def test_commits_reuse_their_memory():
    state = State(weights=np.ones(1 << 20))
    state.commit()
    state.commit()
    tracemalloc.start()
    state.commit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 18


@pytest.mark.parametrize("name", ["commit", "_hidden"])
def test_a_reserved_name_is_refused(name):
    with pytest.raises(ValueError, match=name):
        State(**{name: 1})


def hand_over():
    rank = kf.rank()
    weights, meter, same = np.full(300_000, float(rank)), Meter(rank), np.zeros(2)
    state = State(
        weights=weights,
        meters={"loss": meter},
        a=same,
        b=same,
        box=SimpleNamespace(x=np.full(2, rank)),
        seed=PerRank(rank),
        replica=PerRank(np.full(2, rank), inherit=True),
    )
    inner, calls = state.box.x, []
    state.register_reset_callbacks([lambda: calls.append(kf.size())])
    if rank == 1:
        state.plain, state.b = plain_values(), np.ones(2)
        state.commit()
        state.commit()
    sync(state, 1)
    begin_membership(state)
    for _ in range(2):
        assert (commit_number(state), state.seed, calls) == (2, rank, [3])
        assert state.weights is weights and (weights == 1).all()
        assert (meter.sums.tolist(), meter.history) == ([1] * 3, [1])
        assert state.a.tolist() == [0, 0] and state.b.tolist() == [1, 1]
        assert state.box.x is inner and inner.tolist() == state.replica.tolist() == [1, 1]
        assert repr(state.plain) == repr(copy.deepcopy(plain_values()))
        weights += 1
        roll_back(state)

    state.replica += rank
    sync(state, 0)
    assert state.replica.tolist() == [1 + rank] * 2

    odd = State(meter=Meter() if rank == 0 else None)
    if rank == 0:
        sync(odd, 0)
    else:
        with pytest.raises(ValueError, match=r"'meter'.*no such object in its place"):
            sync(odd, 0)


def test_ranks_take_the_sources_state_in_place():
    with jobs.ranks(hand_over, [0, 0, 1]) as ranks:
        for rank in ranks:
            rank.succeed()
