"""KungFu's own objects, inside a pickle in a checkpoint, open after their classes have changed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kungfu import algorithms, monitors, policies
from kungfu.elastic import Sampler, State
from support.pickled_objects import new_objects, used_objects
from support.states import STORED, enter, roll_back


@pytest.fixture(params=[1, 2, 3, "this release"])
def objects(request, tmp_path):
    path = STORED / f"checkpoint-version-{request.param}-pickled.kungfu"
    if request.param == "this release":
        writer, path = State(box=SimpleNamespace(objects=used_objects())), tmp_path
        writer.checkpoint_to(path, allow_pickle=True)
        enter(writer).commit(checkpoint=True)
    reader = State()
    reader.load_checkpoint(path, allow_pickle=True)
    return reader.box.objects


def layout(x):
    """The classes and attribute names of an object, and of those of ours that it holds."""
    if isinstance(x, State):
        return sorted(vars(x))
    if not type(x).__module__.startswith("kungfu."):
        return None
    own = getattr(x, "__dict__", {})  # A class may give a new attribute's default.
    return type(x), {name: layout(own.get(name)) for name in {*own, *dir(type(x))}}


def test_each_has_the_class_and_the_attributes_of_a_new_one(objects):
    """If this fails after a move or a renaming, add that to _snapshots/_loading/_unpickling.py."""
    for loaded, new in zip(objects, new_objects(), strict=True):
        assert type(loaded) is type(new) and layout(loaded) == layout(new)


def test_they_go_on_where_they_were(objects):
    sampler, queue, per_rank, state, *_ = objects
    assert (sampler.total, sampler.weight) == (4, 1)
    assert list(sampler.steps()) == list(Sampler(10, global_batch=4).steps())[1:]
    assert list(queue.steps(list)) == list("bcde")
    assert (per_rank.value, per_rank.inherit, state.step, state.seed) == (7, True, 3, 5)
    state.commit()
    state.step += 1
    roll_back(state)
    assert state.step == 3
    for x in objects:
        if isinstance(x, algorithms.Algorithm):
            x.before_step(weights := np.ones(2), np.ones(2))
            x.after_step(weights)
            assert x.step == 1
        elif isinstance(x, monitors.Throughput | policies.PolicyRunner):
            x.load_state_dict(x.state_dict())
        elif isinstance(x, torch.utils.data.Sampler):
            assert sorted(x) == list(range(5))
        elif isinstance(x, torch.nn.Module):
            assert x(torch.eye(2)).shape == (2, 2)
