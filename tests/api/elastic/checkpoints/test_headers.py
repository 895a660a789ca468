"""Checkpoints with the right checksum and a wrong header give an error, and never a crash."""

import copy
import random
import warnings
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import kungfu as kf
from kungfu.elastic import State, run
from support.forking import fork_job
from support.states import (
    read_checkpoint,
    write_checkpoint,
)

_WRONG = [
    *(None, True, -1, 0, 1, 3, 64, 700, 2**31, 2**62, -(2**63), 0.5, b"", b"\xff" * 8, {}, []),
    *("", "O", "T", '{"a": "O"}', '["O", [2]]', "V0", "qint8", "load", "strided", "_last"),
    *("numpy", "parameter", "pickle", "object", "sparse_csc", "per_channel", "nested"),
    *([0], [-1], [2**40], [1, 2**62], [0, 8, -8], [1, 3, 1], ["array", 0], ["array", 99]),
]


def make_state():
    model, numbers = torch.nn.Linear(2, 2), np.arange(6.0)
    scales, zeros = torch.ones(2), torch.zeros(2).long()
    return State(
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        arrays=[numbers, numbers[::-2], torch.ones(2, 3).t(), model.weight.detach()[1]],
        others=[np.int8(1), 2**70, deque([1j], 2), {(1,): {2}}, torch.Size([1]), torch.half],
        forms=[torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()],
        quantized=torch.quantize_per_channel(torch.eye(2), scales, zeros, 0, torch.qint8),
        generators=[np.random.RandomState(), np.random.Generator(np.random.Philox())],
    )


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@pytest.mark.slow
def test_wrong_headers():
    fork_job(load_wrong_headers, [0], 400)


def load_wrong_headers(count):
    warnings.simplefilter("ignore")
    state = make_state()
    state.checkpoint_to("good")
    run(lambda state: state.commit(checkpoint=True))(state)
    good, data = read_checkpoint(next(Path("good").glob("*.kungfu")))
    write_checkpoint("wrong", good, data)
    make_state().load_checkpoint("wrong")

    for dtype in ("O", "T", '{"a": "O"}'):
        arrays = [["numpy", dtype, [1], np.dtype("O").itemsize, "cpu", False, None]]
        write_checkpoint(
            "wrong", {"fields": {"x": ["array", 0]}, "arrays": arrays, "pickled": {}}, b"\x01" * 64
        )
        with pytest.raises(kf.KungFuError, match=r"did not write it.*holds references"):
            State().load_checkpoint("wrong")

    draw, loaded = random.Random(0), 0
    for _ in range(count):
        header, arrays = copy.deepcopy(good), bytearray(data)
        node, key = draw.choice(list(slots(header)))
        node[key] = copy.deepcopy(draw.choice(_WRONG))
        arrays[draw.randrange(len(arrays))] = draw.randrange(256)
        write_checkpoint("wrong", header, arrays)
        with suppress(kf.KungFuError, ValueError):
            (state := make_state()).load_checkpoint("wrong")
            loaded += 1
            use(vars(state))
    assert 0 < loaded < count / 2


def use(value):
    """Reads every element, as a script would."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            use(item)
    elif isinstance(value, np.random.RandomState | np.random.Generator):
        value.random(4)
    elif isinstance(value, np.ndarray):
        value.copy()
    # A sparse tensor can rightly have a shape that no memory holds.
    elif torch.is_tensor(value) and value.numel() < 2**20:
        with suppress(RuntimeError):
            value.dequantize() if value.is_quantized else value.to_dense().clone()
