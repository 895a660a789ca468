"""What a change of membership moves, and what goes on in the background."""

import fcntl
import gc
import os
import signal
import threading
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kungfu as kf
from kungfu.elastic import PerRank, State
from support.checkpointing import (
    die,
    during_writes,
    is_first_time,
    new_state,
    run_job,
    saved_step,
    train,
)
from support.checks import each_check, run_checks
from support.disturbing import resize
from support.forking import fork_job
from support.states import enter, prepare_sync, roll_back, sync

MIB = 1 << 20


@each_check(__file__)
def test_on_three_ranks(checks):
    fork_job(all_checks, [0, 0, 1], checks)


def all_checks(checks):
    run_checks(globals(), checks)


def received_during(action):
    """The bytes of arrays that this rank gets from others, by the name of the message."""
    counts = Counter()

    def counting(call):
        def counted(*args, out, **options):
            counts[options.get("name")] += out.nbytes
            return call(*args, out=out, **options)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        for method in ("recv_async", "broadcast"):
            patch.setattr(kf.Group, method, counting(getattr(kf.Group, method)))
        action()
    return counts


def check_only_what_differs_moves():
    def weights():
        return np.arange(MIB, dtype=np.float64)

    state = enter(State(odd=np.ones(3, np.int8), weights=weights(), columns=np.eye(3).T[:2]))
    assert received_during(lambda: sync(state, 0)) == {}
    if kf.rank() == 2:
        state.weights[400_000] = -1
    state.commit()
    state.weights += 1
    roll_back(state)
    assert state.weights[400_000] == (-1 if kf.rank() == 2 else 400_000)
    assert not kf.consensus(prepare_sync(state, is_rolled_back=True))
    moved = received_during(lambda: sync(state, 1, are_alike=False))
    assert kf.consensus(prepare_sync(state))
    assert sum(moved.values()) == MIB * (kf.rank() == 2)
    for _ in range(2):
        assert np.array_equal(state.weights, weights())
        state.weights[::1000] = 0
        roll_back(state)


def check_newcomers_inherit_and_survivors_keep_their_own():
    state = enter(State(replica=PerRank(np.zeros(MIB), inherit=True)))
    if kf.rank():
        state = State(replica=PerRank(np.zeros(MIB), inherit=True))
    state.replica += kf.rank() + 1
    sync(state, 0)
    assert (state.replica == 1).all()
    state.replica += kf.rank()
    if kf.rank() == 2:
        state = State(replica=PerRank(np.zeros(MIB), inherit=True))
    sync(state, 0)
    assert (state.replica == [1, 2, 1][kf.rank()]).all()


def check_an_inherited_field_of_one_survivor_stays_its_own():
    state = enter(State(step=0))
    if kf.rank() == 1:
        state.extra = PerRank(1, inherit=True)
    elif kf.rank() == 2:
        state = State(step=1)
    sync(state, 0)
    assert (state.step, hasattr(state, "extra")) == (0, kf.rank() == 1)


def make_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    model[0].requires_grad_(False)
    return {"model": model, "optimizer": torch.optim.Adam(model[1].parameters())}


def take_step(model, optimizer):
    model(torch.ones(1024)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_trained(state, steps):
    alone = make_training()
    for _ in range(steps):
        take_step(**alone)
    for name, x in alone.items():
        found, expected = (each.state_dict() for each in (getattr(state, name), x))
        assert_close(found.get("state", found), expected.get("state", expected), rtol=0, atol=0)


def check_a_newcomer_trains_while_its_optimizers_state_arrives():
    state = enter(State(**make_training()))
    take_step(state.model, state.optimizer)
    if kf.rank() == 2:
        state = State(**make_training())
        state.old = np.ones(1)  # As if a checkpoint had brought it, and training had deleted it.
        state._from_files.add("old")
    held, send = [], kf.Group.send_async

    def hold_back(group, x, dst, name, timeout):
        if "late" not in name:
            return send(group, x, dst, name=name)
        held.append(lambda: kf.send(x, dst, name=name))
        return send(group, x[:0], kf.rank(), name="unused")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kf.Group, "send_async", hold_back)
        moved = received_during(lambda: sync(state, 0, is_joiner=kf.rank() == 2))
    if kf.rank() == 2:
        # Of 16 MiB, it has the frozen layer, and needs only the other to begin.
        assert moved["kungfu state"] <= 5 * MIB and moved["kungfu late state"] >= 7 * MIB
    state.model(torch.ones(1024)).square().mean().backward()
    kf.barrier()
    for release in held:
        release()
        kf.recv(kf.rank(), name="unused")
    state.optimizer.step()
    assert_trained(state, 2)
    roll_back(state)
    assert_trained(state, 1)


def lose_the_sender_of_late_state(folder):
    gc.freeze()
    send, state = kf.Group.send_async, State(**make_training(), step=0)

    def send_or_die(group, x, dst, name, timeout):
        if "late" in name:
            threading.Timer(0.5, die).start()  # The newcomer has begun its step.
            return group.recv_async(dst, name="never")
        return send(group, x, dst, name=name)

    kf.Group.send_async = send_or_die

    @kf.elastic.run
    def loop(state):
        while state.step < 3:
            take_step(state.model, state.optimizer)
            state.step += 1
            state.commit()
            if state.step == 1:
                resize(3, state.commit)

    loop(state)
    assert_trained(state, 3)
    Path(folder, f"passed {os.environ['KUNGFU_WORKER_ID'][-1]}").touch()


@pytest.mark.slow
def test_a_loss_while_state_arrives_costs_nothing(tmp_path):
    run_job(0, lose_the_sender_of_late_state, "-np 2 -min-np 1", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["passed 1", "passed 2"]


def freeze_a_joiner():
    def freeze(*args, **options):
        os.kill(os.getpid(), signal.SIGSTOP)

    is_joiner = os.environ["KUNGFU_WORKER_ID"].endswith("/1")
    if is_joiner:
        kf.Group.recv_async = freeze

    @kf.elastic.run
    def loop(state):
        state.step += 1
        if state.step == 1:
            resize(2, state.commit)
        print("went on with", kf.size())

    loop(State(step=0, weights=np.full(MIB, is_joiner)))


@pytest.mark.slow
def test_a_rank_that_freezes_during_a_transfer_is_the_one_to_go():
    output = run_job(0, freeze_a_joiner, "-np 1 -min-np 1 -x KUNGFU_TIMEOUT=4 -grace-period 0.1s")
    assert "went on with 1" in output and "worker 1 on 127.0.0.1) was dropped" in output


def test_a_state_keeps_one_copy():
    tracemalloc.start()
    state = enter(State(weights=np.ones(MIB)))
    for _ in range(3):
        state.commit()
        roll_back(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * state.weights.nbytes


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    may_write, write = threading.Event(), Path.open

    def open_late(path, mode="r", *args, **options):
        assert mode != "xb" or may_write.wait(60)
        return write(path, mode, *args, **options)

    def after_commit():
        assert not list(tmp_path.glob("*.kungfu"))
        if state.step == 9:
            may_write.set()

    def lock(*args):
        assert threading.current_thread() is threading.main_thread(), "a fork could keep the lock"
        return call(*args)

    call = fcntl.fcntl
    monkeypatch.setattr(fcntl, "fcntl", lock)
    monkeypatch.setattr(Path, "open", open_late)
    state = new_state()
    state.checkpoint_to(tmp_path, commits=5)
    train(state, 9, after_commit=after_commit)
    assert saved_step(tmp_path) == 5


def lose_a_background_writer(folder):
    during_writes(lambda: is_first_time(folder, "write") and die())
    state = new_state()
    state.checkpoint_to(Path(folder, "saved"), commits=5)
    train(state, 9)


def test_a_background_write_is_repeated_if_its_writer_is_killed(tmp_path):
    run_job(0, lose_a_background_writer, "-np 2 -min-np 1", tmp_path)
    assert saved_step(tmp_path / "saved") >= 4
