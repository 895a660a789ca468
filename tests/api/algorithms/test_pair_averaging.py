"""Pair averaging with prefetching, beside peers that pause, freeze, die and finish."""

import os
import signal
import time

import numpy as np
import psutil

import kungfu as kf
from kungfu.algorithms import PairAveraging
from support.forking import fork_ranks

PAUSED, FROZEN, KILLED, FINISHED = 1, 2, 3, 4


def step(algorithm, weights, update=0.0):
    algorithm.before_step(weights)
    weights += update
    algorithm.after_step(weights)


def step_until(condition, algorithm, weights):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        step(algorithm, weights)
        time.sleep(0.002)


def troubled_rank():
    rank, asked = kf.rank(), []
    pids = kf.all_gather(os.getpid()).tolist()
    algorithm = PairAveraging(choose_peer=lambda step: asked[step % len(asked)] if asked else None)
    weights = np.full(1000, 64.0 * rank)
    step(algorithm, weights)
    kf.ping(rank)  # The save is ahead of this on the loop.
    kf.barrier()
    if rank == PAUSED:
        kf.recv(0)
        step(algorithm, weights, 64)
        kf.recv(0)
    elif rank in (FROZEN, KILLED):
        kf.recv(0)
        os.kill(os.getpid(), signal.SIGSTOP if rank == FROZEN else signal.SIGKILL)
    if rank:
        return

    kf.send(0, FROZEN)
    kf.send(0, KILLED)
    for peer, status in {FROZEN: "stopped", KILLED: "zombie", FINISHED: "zombie"}.items():
        while psutil.Process(pids[peer]).status() != status:
            time.sleep(0.01)
    asked += [FROZEN, KILLED, FINISHED]
    step_until(lambda: algorithm.slow_peers.keys() == {FROZEN}, algorithm, weights)
    step_until(lambda: algorithm.peers == [PAUSED, FROZEN], algorithm, weights)
    assert algorithm.exchanges == 0

    # Steps that are made while a model is on its way are kept whole.
    asked[:] = [PAUSED]
    os.kill(pids[PAUSED], signal.SIGSTOP)
    algorithm.fetch_timeout = lambda: 60
    for _ in range(2):
        step(algorithm, weights)
    step(algorithm, weights, 5)
    os.kill(pids[PAUSED], signal.SIGCONT)
    step_until(lambda: algorithm.exchanges, algorithm, weights)
    assert set(weights) == {32 + 5}

    # A model is used once, however long its owner pauses.
    last = algorithm.step + 50
    step_until(lambda: algorithm.step == last, algorithm, weights)
    assert set(weights) == {37}
    kf.send(0, PAUSED)
    step_until(lambda: algorithm.exchanges == 2, algorithm, weights)
    assert set(weights) == {(37 + 128) / 2}
    kf.send(0, PAUSED)
    os.kill(pids[FROZEN], signal.SIGCONT)


def test_no_peer_stalls_a_rank_or_pulls_it_back():
    assert fork_ranks(troubled_rank, [0, 0, 1, 0, 1], [0, 0, 0, -signal.SIGKILL, 0]) == [""] * 5
