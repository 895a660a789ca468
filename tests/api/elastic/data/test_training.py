"""Samplers, queues and checkpoints in jobs that are really resized and whose workers are killed."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import numpy as np

import kungfu as kf
from kungfu.elastic import PerRank, Sampler, State, TaskQueue
from support import jobs
from support.disturbing import await_change, die_once, launch, resize

SHARDS = [20, 0, 2, 9, 1, 5, 3]


def test_each_sample_and_each_item_is_in_one_committed_step(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1:1\n127.0.0.2:2\n")
    flags = ["-min-np", "1", "-host-discovery-script", f"cat {hosts}", "-replace=false"]
    flags += ["-discovery-interval", "200ms", "-blacklist-cooldown-range", "0", "0"]
    launch(sample_then_queue, ["-np", "3", *flags], str(tmp_path))

    steps = json.loads((tmp_path / "samples").read_text())
    assert sorted(i for step in steps for _, share in step for i in share) == list(range(101))
    assert [size for size, _ in groupby(map(len, steps))] == [3, 2, 3, 2]
    assert {len(share) for step in steps[:-1] for _, share in step} == {2}
    first_rank_0 = steps[0][0][0]
    assert [pid for pid, _ in steps[3]] == [pid for pid, _ in steps[2] if pid != first_rank_0]
    saved = State(sampler=Sampler(101, local_batch=1))
    saved.load_checkpoint(tmp_path / "checkpoints")
    assert (saved.steps, saved.sampler.epoch) == (steps, 1)

    steps = json.loads((tmp_path / "items").read_text())
    items = [item for step in steps for item in step if item]
    for shard, length in enumerate(SHARDS):
        assert [index for owner, index in items if owner == shard] == list(range(length))
    assert [size for size, _ in groupby(map(len, steps))] == [2, 3, 2]
    # No rank is idle while a shard waits.
    first_idle = next(number for number, step in enumerate(steps) if None in step)
    assert {item[0] for step in steps[first_idle:] for item in step if item} <= {
        item[0] for item in steps[first_idle] if item
    }


def sample_then_queue(folder):
    state = State(steps=[], sampler=Sampler(101, local_batch=2))
    state.checkpoint_to(Path(folder, "checkpoints"), commits=4)
    sample(state, folder)
    if not kf.elastic.detached():
        read_shards(State(steps=[], queue=TaskQueue(range(len(SHARDS)))), folder)


def list_hosts(folder, text):
    if kf.rank() == 0:
        Path(folder, "next").write_text(text)
        Path(folder, "next").replace(Path(folder, "hosts"))


@kf.elastic.run
def sample(state, folder):
    while state.sampler.epoch == 0:
        with ThreadPoolExecutor(2) as pool:
            for batch in state.sampler.steps(pool.map(list, state.sampler)):
                if len(state.steps) == 9:
                    die_once(folder, "sampling", 1)
                state.steps.append(kf.all_gather_object([os.getpid(), batch]))
                state.commit()
                if len(state.steps) in (3, 6):
                    list_hosts(folder, f"127.0.0.2:{2 if len(state.steps) == 3 else 3}\n")
                    await_change(state.commit)
    state.commit(checkpoint=True)
    if kf.rank() == 0:
        Path(folder, "samples").write_text(json.dumps(state.steps))


@kf.elastic.run
def read_shards(state, folder):
    queue = state.queue
    while queue.epoch == 0:
        for item in queue.steps(lambda shard: ([shard, i] for i in range(SHARDS[shard]))):
            state.steps.append(kf.all_gather_object(item))
            assert np.isclose(kf.all_reduce(queue.weight, op="avg"), 1)
            assert item is None or item[0] == queue.task
            if len(state.steps) == 6:
                die_once(folder, "reading", 0)
            state.commit()
            if len(state.steps) == 3:
                resize(3, state.commit)
    if kf.rank() == 0:
        Path(folder, "items").write_text(json.dumps(state.steps))


def train_until(folders, last_step):
    state = State(
        step=0,
        counts=np.zeros(23),
        sampler=Sampler(23, local_batch=2),
        own=PerRank(kf.rank()),
        replica=PerRank(f"of {kf.size()}", inherit=True),
    )
    state.checkpoint_to(folders[kf.rank()], commits=1)

    @kf.elastic.run
    def train(state):
        jobs.report("resumed", facts=[state.step, state.sampler.position, state.own, state.replica])
        for indices in state.sampler.steps():
            state.counts += kf.all_reduce(np.bincount(indices, minlength=23))
            state.step += 1
            state.commit()
            if state.step == last_step:
                return
        assert (state.counts == 1).all()

    train(state)


def test_a_job_resumes_at_another_size_from_whichever_host_has_the_newest(tmp_path):
    with jobs.ranks(train_until, [0, 0], [str(tmp_path / "b")] * 2, 3) as ranks:
        for rank in ranks:
            rank.succeed()
    first, _, third = sorted(tmp_path.glob("b/*.kungfu"))
    (tmp_path / "a").mkdir()
    first.rename(tmp_path / "a" / first.name)
    third.write_bytes(third.read_bytes()[:100])
    with jobs.ranks(train_until, [0, 1, 1], [str(tmp_path / x) for x in "abb"], None) as ranks:
        for number, rank in enumerate(ranks):
            rank.succeed()
            assert rank.await_report("resumed")["facts"] == [2, 8, number, "of 2"]
        assert "damaged" in ranks[1].output
