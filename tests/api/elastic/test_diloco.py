"""DiLoCo through two losses and a checkpoint, each with an exchange open, against its equations."""

import os
import signal

import numpy as np
import pytest

import kungfu as kf
from kungfu.algorithms import DiLoCo
from kungfu.elastic import PerRank, State
from support import jobs, simulation
from support.forking import fork_ranks

# Exchanges begin in steps 2, 5, 8 and so on, and each ends two steps later.
OPTIONS = {"fragments": 2, "overlap": 2}
STARTS = {3: [0, 1], 6: [2, 3, 4]}


class Signal:
    """A field that tells rank 2 when a commit has got too far to be refused."""

    is_armed = False

    def state_dict(self):
        if self.is_armed:
            self.is_armed = False
            kf.send(np.zeros(1), 2)
        return {}

    def load_state_dict(self, state):
        pass


def make_state(folder):
    own = PerRank((DiLoCo(6, **OPTIONS), np.zeros(simulation.WIDTH)), inherit=True)
    state = State(own=own, step=0, signal=Signal())
    state.checkpoint_to(folder)
    return state


def train_until(state, last):
    algorithm, weights = state.own
    while state.step < last:
        gradient = simulation.own_gradient(weights, state.step, kf.rank(), kf.size())
        algorithm.before_step(weights)
        weights -= simulation.RATE * gradient
        algorithm.after_step(weights)
        state.step += 1


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def expected_at_the_checkpoint():
    expected = simulation.Diloco(4, 6, STARTS, overlap=2)
    expected.run(range(6))
    expected.keep([0, 1, 2])  # The exchange that was committed still counts rank 3.
    behind = expected.run(range(6, 9))[1].copy()
    expected.run(range(9, 12))
    # Rank 1 has missed the outer step on the first fragment, and the second's exchange is dropped.
    expected.keep([0, 1])
    expected.w[1] = behind
    gradients = simulation.gradients(expected.w, 12)
    expected.w[1, :2], expected.open = expected.z[:2], None
    expected.w -= simulation.RATE * gradients
    expected.run(range(13, 18))
    return expected


def check(state, expected):
    algorithm, weights = state.own
    saved = algorithm.state_dict()
    np.testing.assert_allclose(weights, expected.w[kf.rank()], atol=1e-12)
    np.testing.assert_allclose(saved["global_weights"], expected.z, atol=1e-12)
    assert kf.consensus(np.stack([saved["global_weights"], saved["momentum"]]))
    assert saved["exchange"] is not None
    print("as expected")


@kf.elastic.run
def lose_two_ranks(state):
    if kf.size() == 4:
        state.own[1][:] = simulation.start(4)[kf.rank()]
        train_until(state, 6)
        state.commit()
        train_until(state, 8 if kf.rank() == 3 else 9)
        if kf.rank() == 3:
            kf.recv(0)
            die()
        if kf.rank() == 0:  # Its exchange is open, and waits for rank 3.
            kf.send(np.zeros(1), 3)
        assert state.own[0].state_dict()["exchange"] is None
        train_until(state, 11)
    elif kf.size() == 3:
        train_until(state, 9)
        state.commit()
        train_until(state, 12)
        state.own[0].state_dict()
        if kf.rank() == 0:  # It alone takes this commit.
            state.signal.is_armed = True
            state.commit()
        if kf.rank() == 1:
            kf.send(np.zeros(1), 2)
            kf.recv(2)
        kf.recv(0), kf.recv(1)
        die()
    assert (kf.size(), state.step) == (2, 12)
    train_until(state, 18)
    check(state, expected_at_the_checkpoint())
    state.commit(checkpoint=True)


@kf.elastic.run
def resume(state):
    expected = expected_at_the_checkpoint()
    expected.keep([0, 0, 0])
    expected.run(range(18, 24))
    train_until(state, 24)
    check(state, expected)
    train_until(state, 27)  # It leaves with an exchange open.


def elastic_rank(folder):
    lose_two_ranks(make_state(folder))


def resumed_rank(folder):
    resume(make_state(folder))


@pytest.mark.slow
def test_a_loss_costs_at_most_the_open_exchange_and_a_checkpoint_keeps_it(tmp_path):
    done = jobs.launch(elastic_rank, [2, 2], str(tmp_path), flags=["-min-np", "2"])
    assert done.stdout.count("as expected") == 2 and "Traceback" not in done.stderr, done.stderr
    outputs = fork_ranks(resumed_rank, [0, 0, 1], arguments=[str(tmp_path)])
    assert all("as expected" in output for output in outputs)
