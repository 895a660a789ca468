"""kungfu-ctl doctor."""

import os
import re
import sys
from importlib import metadata

import pytest

from kungfu.native import may_have_gpu, selected_instructions
from support.gpus import needs_gpu
from support.sshd import running_sshd, two_machines


def doctor(launcher, *flags, **options):
    return launcher.start("doctor", *flags, command="kungfu-ctl", **options)


def test_healthy_hosts(launcher, sshd):
    out = doctor(launcher, "-H 127.0.0.1:4,127.0.0.2:4:pet-name", sshd.flags).wait().out
    for line in [
        rf"instructions +{selected_instructions()}",
        "shared memory +available",
        rf"PyTorch +{re.escape(metadata.version('torch'))}",
        r"CUDA +\S",
        r"round trip +[\d.]+ ms to 127",
        r"bandwidth +to 127\S+ [\d.]+ Gbit/s",
    ]:
        assert len(re.findall(rf"^  ok +{line}", out, re.MULTILINE)) == 2, out
    assert "FAIL" not in out and out.endswith("Every check passed.\n")


def test_each_fault_of_a_host_comes_with_its_fix(launcher, tmp_path):
    older = tmp_path / "older/kungfu_collective-0.0.1.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Name: kungfu-collective\nVersion: 0.0.1\n")
    env = {"KUNGFU_SHARED_MEMORY": "0", "KUNGFU_CUDA_RUNTIME": "/missing.so"}
    done = doctor(launcher, f"-x PYTHONPATH={older.parent}", env=env).wait(1)
    failures = dict(re.findall(r"FAIL  (.{13}).*\n +(.*)", done.out))
    assert [name.strip() for name in failures] == ["version", "shared memory", "CUDA"]
    fixes = ["Install the same", "Unset KUNGFU_SHARED_MEMORY", "Set it to the path"]
    assert all(fix in said for fix, said in zip(fixes, failures.values(), strict=True))
    assert "3 checks failed" in done.err

    (bare := tmp_path / "bare-python").write_text(f'#!/bin/sh\nexec {sys.executable} -IS "$@"\n')
    bare.chmod(0o755)
    out = doctor(launcher, f"-python {bare}").wait(1).out
    assert "No module named 'kungfu'" in out and "Install KungFu" in out
    assert "Leave out -job-id" in doctor(launcher, "-job-id x").wait(2).err


# Sets a fault off at the first broadcast, when KungFu's own checks of the GPU have passed.
LATE_FAULT = """
import ctypes, os, sys
if sys.orig_argv[-1] == {path!r} and os.environ.get("RANK") == "1":
    import kungfu as kf
    cuda, nccl = (ctypes.CDLL(file) for file in {files!r})
    broadcast = kf.Group.broadcast
    def faulty(*arguments, **options):
        {fault}
        return broadcast(*arguments, **options)
    kf.Group.broadcast = faulty
"""


def with_fault(launcher, fakes, path, fault):
    files = fakes["KUNGFU_CUDA_RUNTIME"], fakes["KUNGFU_NCCL"]
    code = LATE_FAULT.format(path=path, files=files, fault=fault)
    (launcher.folder / "sitecustomize.py").write_text(code)
    return fakes | {"PYTHONPATH": str(launcher.folder)}


def assert_both_paths_passed(out):
    _, host, nccl = re.split(r"\d+ ranks on .*, with NCCL o\w+\n", out)
    assert re.search("ok +blocking +18 calls through host memory", host) and "NCCL" not in host
    assert re.search(r"ok +in any order +16 calls on NCCL 2\.\d+\.\d+, 2 calls through", nccl), out
    assert out.endswith("Every check passed.\n")


def test_two_healthy_gpus(launcher, fakes):
    done = doctor(launcher, "--gpu", env=fakes).wait()
    assert_both_paths_passed(done.out)
    assert re.search("ok +NCCL +2.30.7", done.out) and "2 ranks on 2 GPUs" in done.out
    assert len(re.findall("ok +(send and recv|mismatch|speed)", done.out)) == 6
    assert "note" not in done.out and not done.err


@needs_gpu
@pytest.mark.gpu
def test_real_gpus(launcher):
    env = {name: text for name, text in os.environ.items() if name.startswith(("CUDA_", "NCCL_"))}
    assert_both_paths_passed(doctor(launcher, "--gpu", env=env).wait().out)


@pytest.mark.slow
def test_a_lone_gpu_whose_nccl_gives_wrong_sums(launcher, fakes):
    env = with_fault(
        launcher, fakes, "nccl", 'ctypes.c_int.in_dll(nccl, "fake_nccl_wrong_sums").value = 1'
    )
    out = doctor(launcher, "--gpu", env=env | {"FAKE_CUDA_DEVICES": "1"}).wait(1).out
    assert "2 ranks on 1 GPU" in out and re.search("note +between GPUs +NCCL was not checked", out)
    assert re.search(r"FAIL +blocking +on rank 1: all_reduce .* should be .*\n.*KUNGFU_NCCL=0", out)


@pytest.mark.slow
def test_a_stuck_copy_with_nccl_off(launcher, fakes):
    env = with_fault(launcher, fakes, "host", "cuda.fake_allow(0, ctypes.c_int64(0))")
    done = doctor(launcher, "--gpu -timeout 4s", env=env | {"KUNGFU_NCCL": "0"}).wait(1)
    assert "reached its -timeout" in done.err
    if "2 ranks" in done.out:  # A busy machine may not have come so far.
        assert re.search(r"note +NCCL +none.*\n +KUNGFU_NCCL is 0", done.out)
        assert re.search(r"FAIL .* did not end on rank .*\n.*raise -timeout.*nvidia-smi", done.out)


@pytest.mark.skipif(may_have_gpu(), reason="needs a machine with no GPU")
def test_no_gpu(launcher):
    out = doctor(launcher, "--gpu").wait(1).out
    assert re.search(r"FAIL +CUDA +no GPU here.*\n.*driver", out) and "NCCL" not in out


@pytest.mark.slow
def test_hosts_that_ssh_reaches_but_that_cannot_reach_each_other(launcher):
    with (
        two_machines() as (near, far),
        running_sshd(launcher.folder, [far.address], far.enter) as sshd,
    ):
        far.ip("address", "add", "10.78.0.2/32", "dev", "lo")
        hosts = f"-H {near.address},10.78.0.2:1:{far.address}"
        out = doctor(launcher, hosts, sshd.flags, enter=near.enter).wait(1).out
    assert re.search(r"FAIL  link +to 10.78.0.2: .*unreachable.*\n.*-network-interfaces", out), out
