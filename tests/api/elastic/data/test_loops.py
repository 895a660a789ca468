"""Data that changes or differs, and loops that would miscount it, on real ranks."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kungfu as kf
from kungfu.elastic import Sampler, State, TaskQueue
from support.checks import each_check, run_checks
from support.disturbing import die_once, launch, resize
from support.forking import fork_job


class Subset(SimpleNamespace):
    def __len__(self):
        return len(self.indices)


def of_all(own):
    return sorted(x for share in kf.all_gather_object(own) for x in share if x is not None)


def epoch_of(source):
    if isinstance(source, Sampler):
        return of_all([index for share in source.steps() for index in share])
    return of_all(list(source.steps(lambda task: [task])))


@each_check(__file__)
def test_changes_differences_and_wrong_loops(checks):
    fork_job(all_checks, [0, 0], checks)


def all_checks(checks):
    run_checks(globals(), checks)


def check_the_weight_of_an_empty_share_needs_no_pickle():
    def train(state):
        for _ in state.sampler.steps():
            state.loss = 1.5 * state.sampler.weight
            state.commit()

    state = State(sampler=Sampler(1, global_batch=2), loss=0.0)
    state.checkpoint_to("weight")
    kf.elastic.run(train)(state)
    assert kf.all_gather_object(state.loss) == [3, 0]


def sources_of(data):
    return Sampler(data, global_batch=2), TaskQueue(data)


def steps_of(source):
    return source.steps() if isinstance(source, Sampler) else source.steps(lambda task: [[task]])


def check_data_may_change_between_epochs():
    data = []
    sources = sources_of(data)
    for length in (4, 6, 3, 0, 5):
        data[:] = range(length)
        for source in sources:
            assert epoch_of(source) == data


def check_data_must_not_change_within_an_epoch():
    data = list(range(6))
    for source in sources_of(data):
        with pytest.raises(ValueError, match="only between epochs"):
            for _ in steps_of(source):
                data.append(len(data))
    saved, shorter = Sampler(data, global_batch=2), Sampler(data[1:], global_batch=2)
    next(saved.steps())
    shorter.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="epoch of 8 samples, but its data has 7"):
        next(shorter.steps())

    class Loader(SimpleNamespace):
        def __iter__(self):
            return map(np.array, self.batch_sampler)

    loader = Loader(dataset=data, batch_sampler=Sampler(len(data), global_batch=2))
    assert len(list(loader.batch_sampler.steps(loader))) == 4
    data.append(8)
    with pytest.raises(ValueError, match="data set itself"):
        next(loader.batch_sampler.steps(loader))


def check_ranks_must_agree():
    rank = kf.rank()
    names = ["a/0.npz", "b/0.npz"][:: 1 - 2 * rank]
    for what, source in [
        ("length", Sampler(4 * rank, global_batch=2)),
        ("seed", Sampler(4, global_batch=2, seed=rank)),
        ("batch", Sampler(4, local_batch=1 + rank)),
        ("drop_last", Sampler(4, local_batch=1, drop_last=rank)),
        ("checksum", Sampler(["a.png", "b.png"][:: 1 - 2 * rank], global_batch=2)),
        ("checksum", Sampler(Subset(indices=np.arange(2) + rank), global_batch=2)),
        ("number of tasks", TaskQueue(range(2 + rank))),
        ("checksum", TaskQueue(names)),
        ("checksum", TaskQueue([{"path": name} for name in names])),
        ("seed", TaskQueue([0, 1], shuffle=True, seed=rank)),
    ]:
        with pytest.raises(kf.MismatchError, match=f"{what}: rank 0 has"):
            next(steps_of(source))
    paths = [f"/host{rank}/{name}" for name in sorted(names)]
    assert len(epoch_of(TaskQueue(paths))) == len(epoch_of(Sampler(paths, global_batch=2))) == 2


def check_a_step_that_was_not_begun_is_given_back():
    for source in sources_of(range(8)):
        state, seen = State(source=source), []
        # The second loop ends with its epoch, so the third is left in its first step.
        for limit in (4, 8, 8, 10, 16):
            for share in steps_of(source):
                if len(seen) >= limit:
                    break
                seen += of_all(share)
            state.commit()
        assert sorted(seen[:8]) == sorted(seen[8:]) == list(range(8))
    for source in sources_of(range(8)):
        seen = []
        while not source.epoch:
            for number, share in enumerate(steps_of(source)):
                seen += of_all(share)
                if number == 1:
                    break
        assert sorted(seen) == list(range(8))


def check_a_task_must_give_the_same_items():
    queue = TaskQueue([0, 1])
    items = [{"x": np.full((2, 3), number / 3), "name": str(number)} for number in range(3)]
    next(queue.steps(lambda task: items))
    assert next(queue.steps(lambda task: iter(items))) is items[1]
    with pytest.raises(ValueError, match="now has others"):
        next(queue.steps(lambda task: items[1:]))


def check_commits():
    def train(loop, source, name):
        state = State(source=source if name != "outside" else None, step=0)
        state.checkpoint_to(f"{type(source).__name__} {name}")
        kf.elastic.run(loop)(state, source)

    def at_the_end(state, source):
        for share in steps_of(source):
            of_all(share)
            state.commit()
            kf.all_reduce(np.ones(1))

    def with_no_collective(state, source):
        for _ in steps_of(source):
            state.step += 1
            state.commit()
            kf.barrier()

    def at_the_top(state, source):
        for share in steps_of(source):
            state.commit()
            of_all(share)

    def reading_ahead(state, source):
        steps = steps_of(source)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(next, steps).result()
        try:
            state.commit()
        finally:
            steps.close()

    for loop, name, error in [
        (at_the_end, "end", None),
        (with_no_collective, "alone", None),
        (at_the_top, "top", "end of the loop's body"),
        (at_the_end, "outside", "no field of the State"),
        (reading_ahead, "ahead", "Another thread"),
    ]:
        for source in sources_of(range(8)):
            if error is None:
                train(loop, source, name)
                assert source.epoch == 1
            else:
                with pytest.raises(ValueError, match=error):
                    train(loop, source, name)


def check_a_resumed_function_cannot_start_the_epochs_again():
    @kf.elastic.run
    def train(state):
        for epoch in range(3):
            state.sampler.set_epoch(epoch)
            for _ in state.sampler.steps():
                if epoch == 1:
                    return

    train(state := State(sampler=Sampler(4, global_batch=2)))
    with pytest.raises(ValueError, match="would repeat epochs"):
        train(state)


def test_a_queue_of_the_first_release_loads_although_its_file_names_repeat():
    queue = TaskQueue(["a/0", "b/0"])
    saved = {"kind": "TaskQueue", "version": 1, "tasks": 2886183358}
    queue.load_state_dict(
        saved | {"shuffle": False, "seed": 0, "epoch": 0, "next": 1, "open": {0: 1}}
    )
    assert "".join(queue.steps(list)) == "/0b/0"


def test_growing_data_through_a_join_and_crashes(tmp_path):
    launch(grow, ["-np", "2", "-min-np", "1", "-replace=false"], str(tmp_path))
    epochs, tests = json.loads((tmp_path / "seen").read_text())
    assert list(map(sorted, epochs)) == [list(range(length)) for length in (4, 7, 10)]
    assert tests == [list(range(6))] * 3


def grow(folder):
    data = list(range(4))
    sampler = Sampler(data, global_batch=2)
    outside = Sampler(6, global_batch=2, shuffle=False)

    @kf.elastic.run
    def train(state):
        while sampler.epoch < 3:
            for share in sampler.steps():
                state.epochs[sampler.epoch] += of_all(share)
                state.commit()
                if len(state.epochs[1]) == 2 and kf.size() == 2:
                    resize(3, state.commit)
            data.extend(range(len(data), len(data) + 3))
            tested = []
            for share in outside.steps():
                if sampler.epoch == 2 and tested:
                    die_once(folder, "after the data grew", 0)
                tested += of_all(share)
            state.tests.append(tested)
        if kf.rank() == 0:
            Path(folder, "seen").write_text(json.dumps([state.epochs, state.tests]))

    train(State(sampler=sampler, data=data, epochs=[[], [], []], tests=[]))
