"""kungfu-bench --device cuda: on the fake libraries, and on any real GPU."""

import pytest

from support import ROOT
from support.bench import BRIEF, measure
from support.gpus import needs_gpu

# Gloo stands in for torch's NCCL. Each rank has the fake GPU that `{gpu}` gives.
FAKE_TORCH = """
import os, sys
from types import SimpleNamespace
from unittest.mock import Mock
if "kungfu.bench" in sys.orig_argv:
    sys.modules["torch"] = Mock(__spec__=Mock())
elif sys.orig_argv[-1] == "cuda" and "-m" not in sys.orig_argv:
    import torch
    from support import fake_cuda, fake_torch_cuda
    gpu = os.environ["CUDA_VISIBLE_DEVICES"] = {gpu}
    fake_torch_cuda.install()
    cuda, dist = torch.cuda, torch.distributed
    cuda.init = lambda: None
    cuda.device_count, cuda.current_device = lambda: 1, lambda: 0
    cuda.get_device_properties = lambda device: SimpleNamespace(name="Fake", uuid=gpu)
    cuda.synchronize, cuda.nccl.version = fake_cuda.drain, lambda: (2, 30, 7)
    torch.Tensor.cuda = torch.Tensor.clone
    init = dist.init_process_group
    dist.init_process_group = lambda backend: init(backend.replace("nccl", "gloo"))
"""
EVERYONE = "--device", "cuda", "--api", "kf,torch", "--compare", "nccl,gloo", *BRIEF


def on_fakes(folder, fakes, gpu):
    (folder / "sitecustomize.py").write_text(FAKE_TORCH.format(gpu=gpu))
    return fakes | {"PYTHONPATH": f"{folder}:{ROOT / 'tests'}"}


def assert_paths(document, tables, is_shared):
    """Each of our rows says which path it took, and is compared with the peers that ran."""
    peers = {"Gloo"} if is_shared else {"Gloo", "torch NCCL"}
    assert {row["contender"] for row in document["results"]} == {"kungfu", "kungfu torch", *peers}
    for row in document["results"]:
        if row["contender"] not in peers:
            assert row["path"].startswith("host" if is_shared else "NCCL 2."), tables
            assert row["path"] in tables and peers <= row["ratios"].keys()
    assert document["settings"]["gpus"][0] in tables
    assert ("torch NCCL is left out" in tables) == ("shares its GPU" in tables) == is_shared


@pytest.mark.slow
def test_a_fake_gpu_for_each_rank(tmp_path, fakes):
    variables = on_fakes(tmp_path, fakes, 'os.environ["RANK"]')
    cases = "--collective", "all_reduce,gather", "--sizes", "256K"
    assert_paths(*measure(tmp_path, *EVERYONE, *cases, variables=variables), is_shared=False)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("ranks", [1, 2])
def test_real_gpus(tmp_path, ranks):
    cases = "-np", ranks, "--collective", "all", "--sizes", "64K,4M"
    document, tables = measure(tmp_path, *EVERYONE, *cases)
    assert_paths(document, tables, is_shared=len(document["settings"]["gpus"]) < ranks)
