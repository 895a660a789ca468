"""Which CUDA runtime and NCCL are adopted, and what is said when none will do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.fake_cuda import build, has_gpu

NAME = "libcudart.so.12"

# Opens the runtimes named as arguments, each failing with the code after its "=".
PROGRAM = """
import ctypes, sys
from kungfu.native import DeviceMemory, KungFuError

def runtimes():
    return sorted({line.split()[-1] for line in open("/proc/self/maps") if "libcudart" in line})

assert not runtimes()
sys.path = sys.argv[1].split(":")
for file, code in (argument.split("=") for argument in sys.argv[2:]):
    if int(code):
        ctypes.CDLL(file).fake_fail(b"cudaGetDeviceCount", 0, int(code))
    else:
        ctypes.CDLL(file)
try:
    DeviceMemory(4096, 1, 0, 1)
except (KungFuError, ValueError) as error:
    print(error)
else:
    for file in runtimes():
        if hasattr(ctypes.CDLL(file), "fake_pinned_bytes"):
            if ctypes.c_int64.in_dll(ctypes.CDLL(file), "fake_pinned_bytes").value:
                print(file)
"""


def load(*opened, packages="", prologue="", **settings):
    inherited = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    command = [sys.executable, "-c", prologue + PROGRAM, str(packages), *opened]
    environment = inherited | {name: str(value) for name, value in settings.items()}
    return subprocess.check_output(command, env=environment, text=True, timeout=60).strip()


@pytest.fixture(scope="module")
def fake_runtime(tmp_path_factory):
    return build("fake_cuda.c", tmp_path_factory.mktemp("cuda") / NAME, f"-Wl,-soname,{NAME}")


@pytest.fixture
def install(fake_runtime, tmp_path):
    def copy(name):
        (tmp_path / name).parent.mkdir(parents=True)
        return str(shutil.copy(fake_runtime, tmp_path / name))

    return copy


def test_order_of_search(install, tmp_path):
    if has_gpu():
        pytest.skip("a real runtime on this machine would be adopted")
    named = install("named/runtime-libcudart.so")
    opened = install("opened/libcudart.so.12")
    wheel12 = install("nvidia/cuda_runtime/lib/libcudart.so.12")
    system = install("system/libcudart.so.12")
    toolkit = install("toolkit/lib64/libcudart.so.13")

    settings = {"CUDA_HOME": tmp_path / "toolkit"}
    assert load(**settings) == toolkit
    settings["LD_LIBRARY_PATH"] = f"{Path(system).parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert load(**settings) == system
    assert load(packages=tmp_path, **settings) == wheel12
    wheel13 = install("nvidia/cu13/lib/libcudart.so.13")
    assert load(packages=tmp_path, **settings) == wheel13
    assert load(f"{opened}=0", packages=tmp_path, **settings) == opened
    assert load(f"{opened}=35", packages=tmp_path, **settings) == wheel13
    assert load(f"{opened}=0", KUNGFU_CUDA_RUNTIME=named) == named


def test_no_runtime(tmp_path):
    # The machine may have one, so each file name is spoilt on its way to dlopen.
    hide = "import kungfu.native, os; os.fsencode = lambda name: name.encode() + b'.absent'"
    assert "pip install nvidia-cuda-runtime" in load(packages=tmp_path, prologue=hide)


def test_a_named_file_that_is_no_runtime(tmp_path):
    missing = load(KUNGFU_CUDA_RUNTIME=tmp_path / "missing.so")
    assert "KUNGFU_CUDA_RUNTIME" in missing and "No such file" in missing
    assert "undefined symbol: cudaGetDeviceCount" in load(KUNGFU_CUDA_RUNTIME="libm.so.6")


@pytest.mark.parametrize(("code", "advice"), [(35, "driver is missing"), (100, "nvidia-smi")])
def test_no_driver_or_no_gpu(fake_runtime, code, advice):
    message = load(f"{fake_runtime}={code}", KUNGFU_CUDA_RUNTIME=fake_runtime)
    assert str(fake_runtime) in message and f"CUDA error {code}" in message and advice in message


def test_a_limit_that_is_no_number():
    assert "whole number of bytes, not 'lots'" in load(KUNGFU_PINNED_BYTES="lots")


def find_nccl(*opened, packages="", **settings):
    program = """
import ctypes, sys
from kungfu.info import nccl_built
from kungfu.native import load_nccl
sys.path = [sys.argv[1]]
for file in sys.argv[2:]:
    ctypes.CDLL(file)
assert nccl_built() != bool(load_nccl().problem)
files = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}
print(load_nccl().problem or files)
"""
    command = [sys.executable, "-c", program, str(packages), *opened]
    return subprocess.check_output(command, env=os.environ | settings, text=True, timeout=60)


def test_which_nccl_is_used(fakes, tmp_path):
    opened, wheel = fakes["KUNGFU_NCCL"], tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    wheel.parent.mkdir(parents=True)
    shutil.copy(opened, wheel)
    assert find_nccl(packages=tmp_path) == f"{{'{wheel}'}}\n"
    assert find_nccl(opened, packages=tmp_path) == f"{{'{opened}'}}\n"
    assert "undefined symbol: ncclGetVersion" in find_nccl(KUNGFU_NCCL="libm.so.6")
    assert "NCCL_COMM_BLOCKING=1" in find_nccl(opened, NCCL_COMM_BLOCKING="1")
