"""What `hvd.elastic` stores: its sampler's place in Horovod's order, and checkpoints."""

import random

import numpy as np
import pytest

import kungfu.horovod.torch as hvd
from support.forking import fork_job


def test_order_and_saved_states():
    fork_job(check_order_and_saved_states, [0, 0])


def horovods_order(length, seed):
    order = list(range(length))
    random.Random(seed).shuffle(order)
    return order


def check_order_and_saved_states():
    sampler, own = hvd.elastic.ElasticSampler(range(10), seed=3), slice(hvd.rank(), None, 2)
    assert list(sampler) == horovods_order(10, 3)[own]
    sampler.record_batch(0, 2)
    assert list(sampler) == horovods_order(10, 3)[own], "records count only after a reset"
    sampler.load_state_dict({"epoch": 2, "processed_num": 4})
    assert list(sampler) == horovods_order(10, 5)[4:][own]

    # Format 1 counted in another order. It holds to the end of that epoch, however often saved.
    old = np.random.RandomState([3, 0, 2, 0]).permutation(10).tolist()
    sampler.load_state_dict(
        {"kind": "ElasticSampler", "version": 1, "epoch": 2, "processed_num": 4}
    )
    sampler.set_epoch(2)
    assert list(sampler) == old[4:][own]
    sampler.record_batch(0, 1)
    sampler, saved = hvd.elastic.ElasticSampler(range(10), seed=3), sampler.state_dict()
    sampler.load_state_dict(saved)
    assert list(sampler) == old[6:][own]
    sampler.set_epoch(3)
    sampler.load_state_dict(sampler.state_dict())
    assert list(sampler) == horovods_order(10, 6)[own]
    with pytest.raises(ValueError, match="format 3"):
        sampler.load_state_dict(saved | {"version": 3})


def test_a_state_that_keeps_its_own_copies_cannot_be_checkpointed(tmp_path):
    class Custom(hvd.elastic.ObjectState):
        def restore(self):
            self.value = self.saved

    for method in (Custom.checkpoint_to, Custom.load_checkpoint):
        with pytest.raises(TypeError, match="overrides restore"):
            method(Custom(step=0), tmp_path)
