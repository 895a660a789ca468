"""Runs a test's ranks on the fake libraries, or on this machine's GPUs."""

import os

import pytest

import kungfu as kf
from support import fake_cuda
from support.jobs import launch

needs_gpu = pytest.mark.skipif(not fake_cuda.has_gpu(), reason="needs a GPU")
on_both = pytest.mark.parametrize(
    "kind", ["fake", pytest.param("real", marks=[needs_gpu, pytest.mark.gpu])]
)


def launch_on(kind, fakes, function, slots, *arguments, env=None, **options):
    """The ranks must begin with `own_gpu` or `torch_device`."""
    variables = fakes if kind == "fake" else {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    variables = variables | {"KUNGFU_TEST_GPU": kind, "KUNGFU_TIMEOUT": "60"} | (env or {})
    flags = ["-allow-nvlink"] * (kind == "real")  # There may be too few GPUs.
    return launch(function, slots, *arguments, env=variables, flags=flags, **options)


def own_gpu():
    """Gives this rank a fake GPU to itself, as device 0."""
    os.environ["CUDA_VISIBLE_DEVICES"] = str(kf.rank())


def torch_device():
    """Sets torch up for this rank's GPU, real or fake, and returns its device."""
    import torch

    if os.environ.get("KUNGFU_TEST_GPU") == "fake":
        from support import fake_torch_cuda

        own_gpu()
        fake_torch_cuda.install()
        return torch.device("cpu")
    if torch.cuda.device_count() < kf.size():
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank {kf.rank()}"
    torch.cuda.set_device(kf.rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
