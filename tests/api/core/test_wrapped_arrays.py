"""Tensors and arrays that are more than their memory: handled, or refused before a call begins."""

import os
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

import kungfu as kf
from kungfu.transport.arrays import read_array
from support.forking import fork_job


def test_each_call_refuses_them_by_name_or_reads_their_values():
    fork_job(passes_wrapped_tensors, [0, 0])


def passes_wrapped_tensors():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    warnings.simplefilter("ignore")
    rank, url = kf.rank(), f"file://{os.getcwd()}/torch"
    dist.init_process_group("kungfu", url, rank=rank, world_size=2)
    world, x = dist.group.WORLD, torch.ones(4)
    refused = {
        "DTensor": DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)]),
        "MaskedTensor": torch.masked.masked_tensor(x, x > 0),
        "quantized|qint8": torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        "sparse_csr": torch.ones(2, 2).to_sparse_csr(),
        "nested": torch.nested.nested_tensor([x[:2], x[:2]]),
    }
    calls = [
        kf.all_reduce,
        lambda t: kf.broadcast(x, out=t),
        lambda t: kf.grouped_all_reduce([x, t]),
        lambda t: kf.send(t, 1),
        lambda t: kf.recv(1, out=t),
        lambda t: world.allreduce([t]),
        lambda t: world.allreduce_coalesced([t, t]),
        lambda t: world.broadcast([t], 1),
        lambda t: world.allgather([[t, t]], [x]),
        lambda t: world.scatter([x], [[t, t]], 0),
        lambda t: world.alltoall([t, t], [x, x]),
        lambda t: world.reduce_scatter([x], [[t, t]]),
        lambda t: world.send([t], 1, 0),
        lambda t: world.recv([t], 1, 0),
    ]
    # On one rank only, so a call that began would leave the next one without its partner.
    for name, tensor in refused.items() if rank == 0 else ():
        for call in calls:
            with pytest.raises(TypeError, match=name):
                call(tensor)

    z = torch.tensor([1 + 2j, 3 - 4j]) * (rank + 1)
    for view in (lambda: z.clone().conj(), lambda: z.clone().conj().imag):
        total = view().resolve_conj().resolve_neg() * 3 / (rank + 1)
        assert kf.all_reduce(view()).equal(total)
        world.allreduce([own := view()]).wait()
        world.allgather([rows := [view(), view()]], [own]).wait()
        assert all(each.equal(total) for each in (own, *rows))


def test_any_masked_array_is_refused():
    class Masked(np.ndarray):
        mask = None

    for x in (np.ma.array([1, 2], mask=[0, 1]), np.ones(2).view(Masked)):
        with pytest.raises(TypeError, match="would lose its mask"):
            read_array(x)
