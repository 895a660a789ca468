"""Whatever a module holds is broadcast, or every rank raises the same error."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from support.checks import each_check, run_checks
from support.forking import fork_job


@each_check(__file__)
def test_two_ranks(checks):
    fork_job(run_every_check, [0, 0], checks, env={"GLOO_SOCKET_IFNAME": "lo"})


def run_every_check(checks):
    warnings.simplefilter("ignore")  # Several layouts are in beta, or deprecated.
    run_checks(globals(), checks)


class WithExtraState(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.extra = {
            "rank": rank,
            "seen": torch.arange(1 + rank),
            "mask": matrix(rank).to_sparse(),
        }

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def matrix(rank):
    """Rank 1's has more entries."""
    return torch.tensor([[1.0 + rank, 0], [3 * rank, 4]])


def quantized(rank):
    scales, zeros = torch.tensor([0.5, 1]) / (1 + rank), torch.tensor([rank, 0])
    return torch.quantize_per_channel(matrix(rank), scales, zeros, 0, torch.qint8)


def in_inference_mode(rank):
    with torch.inference_mode():
        return matrix(rank).T


TENSORS = {
    "coo": lambda rank: matrix(rank).to_sparse(),
    "hybrid": lambda rank: matrix(rank).to_sparse(1),
    "csr": lambda rank: matrix(rank).to_sparse_csr(),
    "bsc": lambda rank: matrix(rank).to_sparse_bsc((1, 1)),
    "per tensor": lambda rank: torch.quantize_per_tensor(
        matrix(rank), 1 / (1 + rank), 0, torch.quint8
    ),
    "per channel": quantized,
    "mkldnn": lambda rank: matrix(rank).to_mkldnn(),
    "nested": lambda rank: torch.nested.nested_tensor([torch.ones(1 + rank), matrix(rank)[0]]),
    "jagged": lambda rank: torch.nested.nested_tensor(
        [matrix(rank)[0, rank:]], layout=torch.jagged
    ),
    "expanded": lambda rank: matrix(rank)[0].expand(3, 2),
    "expanded on one rank": lambda rank: matrix(1) if rank else torch.ones(1).expand(2, 2),
    "overlapping": lambda rank: matrix(rank).view(4).unfold(0, 2, 1),
    "conjugate": lambda rank: (matrix(rank) * 1j).conj(),
    "negative": lambda rank: (matrix(rank) * 1j).conj().imag,
    "inference": in_inference_mode,
    "empty": lambda rank: torch.ones(0, 1).expand(0, 3),
    "float8": lambda rank: matrix(rank).to(torch.float8_e4m3fn),
}


def values(x):
    if x.is_nested:
        return [row.tolist() for row in x.unbind()]
    return (x.dequantize() if x.is_quantized else x.to_dense()).tolist()


def holding(tensor, **options):
    (module := nn.Module()).register_buffer("held", tensor, **options)
    return module


def check_tensors_of_every_kind():
    for root in (0, 1):
        for kind, make in TENSORS.items():
            for persistent in (True, False):
                module = holding(tensor := make(kf.rank()), persistent=persistent)
                kt.broadcast_parameters(nn.Sequential(module, module), root)
                assert module.held is tensor and values(tensor) == values(make(root)), kind

            module, expected = holding(make(kf.rank())), values(make(root))
            try:
                hvd.broadcast_parameters(module.state_dict(), root)
                outcome = "copied" if values(module.held) == expected else "missed"
            except kf.MismatchError as error:
                outcome = str(error)
            assert kf.consensus(outcome) and outcome != "missed", kind

    module = holding((torch.eye(2) * (1 + kf.rank())).to_sparse())
    kt.broadcast_parameters(module.state_dict(), 1)
    assert values(module.held) == [[2, 0], [0, 2]]
    module.weight = nn.Parameter(matrix(kf.rank()).to_sparse_csr())
    kt.broadcast_parameters(module, 1)
    assert values(module.weight) == values(matrix(1)) and module.weight.requires_grad


def check_extra_state():
    for broadcast in (kt.broadcast_state, kt.broadcast_parameters, None):
        model = nn.Sequential(nn.BatchNorm1d(1), WithExtraState(kf.rank()))
        model[0].running_mean += kf.rank()
        if broadcast:
            broadcast(model, 1)
        else:
            assert kt.join(model) == 1
        torch.testing.assert_close(model[1].extra["seen"], torch.arange(2))
        assert (model[1].extra["rank"], model[0].running_mean) == (1, 1)
        assert values(model[1].extra["mask"]) == values(matrix(1))
        kt.broadcast_parameters(model.state_dict())
    with pytest.raises(kf.MismatchError, match=r"(?s)_extra_state.*Pass the module"):
        kt.broadcast_parameters(WithExtraState(kf.rank()).state_dict())
    model[1].extra = lambda: None
    with pytest.raises(TypeError, match="Rank 0 cannot send"):
        kt.broadcast_state(model)


def check_a_quantized_model():
    def make(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 2)))

    kt.broadcast_parameters(model := make(kf.rank()))
    assert torch.equal(model(torch.ones(1, 4)), make(0)(torch.ones(1, 4)))
    with pytest.raises(kf.MismatchError, match="Pass the module"):
        kt.broadcast_parameters(make(kf.rank()).state_dict())


def check_lazy_modules_and_caches():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    model.register_buffer("cache", torch.ones(1 + kf.rank()), persistent=False)
    with pytest.raises(TypeError, match="forward pass first"):
        kt.broadcast_parameters(model)
    if kf.rank() == 0:
        model(torch.eye(3))
    kt.broadcast_parameters(model)
    assert kf.consensus(model.eval()(torch.eye(3))) and len(model.cache) == 1 + kf.rank()
    with pytest.raises(TypeError, match=r"rank 1: .* meta device"):
        kt.broadcast_parameters(nn.Linear(1, 1, device=["cpu", "meta"][kf.rank()]))


def check_sharded_models():
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group(
        "gloo", Path("gloo").resolve().as_uri(), rank=kf.rank(), world_size=kf.size()
    )
    model = fully_shard(nn.Linear(2, 4))
    shard = model.weight.to_local().clone()
    local = kt.optimizers.LocalSGDOptimizer(torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    for call in [
        lambda: kt.broadcast_parameters(model),
        lambda: kt.broadcast_parameters(model.state_dict()),
        lambda: kt.broadcast_parameters(model.parameters()),
        lambda: kt.join(model),
        lambda: kt.DistributedOptimizer(torch.optim.SGD(model.parameters())),
        lambda: hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()), op=hvd.Adasum),
        lambda: kt.optimizers.LocalSGDOptimizer(torch.optim.SGD(model.parameters())),
        lambda: local.synchronize_weights(model),
        lambda: local.add_param_group({"params": model.parameters()}),
    ]:
        with pytest.raises(TypeError, match="DTensor"):
            call()
    model(torch.ones(2)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters(), lr=0)).step()
    with pytest.raises(TypeError, match="DTensor"):
        kt.broadcast_optimizer_state(optimizer)
    assert torch.equal(model.weight.to_local(), shard)
    torch.distributed.destroy_process_group()
