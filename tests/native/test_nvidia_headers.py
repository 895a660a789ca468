"""Our declarations of CUDA and NCCL, and the fakes, against the files from `make nvidia`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, require
from support.fake_cuda import has_gpu

WHEELS = ROOT / "build/nvidia"
CUDA = {12: WHEELS / "nvidia/cuda_runtime", 13: WHEELS / "nvidia/cu13"}
RUNTIMES = {version: folder / f"lib/libcudart.so.{version}" for version, folder in CUDA.items()}
NCCL = WHEELS / "nvidia/nccl/lib/libnccl.so.2"
CHECKS = Path(__file__).with_name("nvidia_headers.cpp")
CUDA_HEADER = ROOT / "native/src/cuda/runtime.h"
NCCL_HEADER = ROOT / "native/src/cuda/nccl_api.h"


@pytest.fixture(autouse=True)
def wheels():
    require((WHEELS / ".installed").exists(), "NVIDIA's wheels: run `make nvidia`")


def compiler_errors(version, *command):
    # Version 12 borrows crt/ from 13. It holds only qualifiers, and its own comes with all of nvcc.
    folders = [CUDA[version], CUDA[13], NCCL.parents[1]]
    includes = [f"-isystem{folder}/include" for folder in folders]
    # nccl.h includes these without using them. They need more wheels, and overload the C calls.
    skipped = [f"-D__CUDA_{name}_H__" for name in ("RUNTIME", "FP16", "BF16", "FP8")]
    command = [*command, "-fsyntax-only", *includes, *skipped]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return result.stderr if result.returncode else None


def disagreements(version, native=ROOT / "native"):
    includes = [f"-I{native}/src", f"-I{native}/include"]
    return compiler_errors(version, "c++", "-std=c++17", *includes, CHECKS)


@pytest.mark.parametrize("version", CUDA)
def test_our_declarations(version):
    assert disagreements(version) is None


def test_no_constant_is_left_out():
    program = (ROOT / "native/include/nccl_program.h").read_text()
    enums = " ".join(re.findall(r"enum kf_nccl_(?:type|op) {(.*?)}", program, re.DOTALL))
    headers = CUDA_HEADER.read_text() + NCCL_HEADER.read_text()
    ours = re.findall(r"\b(?:CUDA|NCCL)_\w+(?= +[=\d])", headers) + re.findall(r"KF_\w+", enums)
    assert set(ours) == set(re.findall(r"^SAME\(([A-Z]\w+),", CHECKS.read_text(), re.MULTILINE))


def test_mistakes_are_noticed(tmp_path):
    mistakes = {
        "type of &cudaMalloc": ("Malloc, void **, size_t", "Malloc, void **, int"),
        "type of &cudaEventQuery": ("EventQuery, cuda_event", "EventQuery, cuda_stream"),
        "type of &ncclCommInitRankConfig": ("int, nccl_id, int", "int, nccl_id *, int"),
        "type of &ncclRecv": ("Recv, void *, size_t, int,", "Recv, void *, size_t,"),
        "offset of magic": ("magic, version", "version, magic"),
        "value of CUDA_NOT_READY": ("= 600", "= 34"),
        "value of KF_NCCL_MAX": ("KF_NCCL_MAX, KF_NCCL_MIN", "KF_NCCL_MIN, KF_NCCL_MAX"),
    }
    for folder in ("include", "src/cuda"):
        for header in shutil.copytree(ROOT / "native" / folder, tmp_path / folder).glob("*.h"):
            text = header.read_text()
            for right, wrong in mistakes.values():
                text = text.replace(right, wrong)
            header.write_text(text)
    errors = disagreements(13, tmp_path)
    assert [complaint for complaint in mistakes if f"failed: {complaint}" not in errors] == []


@pytest.mark.parametrize("version", CUDA)
def test_the_fakes(version):
    sources = [ROOT / "tests/support" / name for name in ("fake_cuda.c", "fake_nccl.c")]
    assert compiler_errors(version, "cc", "-D_GNU_SOURCE", "-DNVIDIA_HEADERS", *sources) is None


def run_on_library(library, header, prefix, program):
    """Finds each call of the header's table in a child process, which then runs `program`."""
    names = [prefix + name for name in re.findall(r"CALL\([^,()]+, (\w+),", header.read_text())]
    assert len(names) > 10
    prologue = f"""
from ctypes import *
library, number = CDLL({str(library)!r}), c_int(-1)
for name in {names}: getattr(library, name)
text = library.{prefix}GetErrorString
text.restype = c_char_p
"""
    subprocess.run([sys.executable, "-S", "-c", prologue + program], check=True, timeout=60)


@pytest.mark.parametrize("version", CUDA)
def test_the_real_runtime(version):
    without_a_driver = """
assert library.cudaGetDeviceCount(byref(number)) == 35 and number.value == -1
assert library.cudaMalloc(byref(c_void_p()), c_size_t(1)) == 35
assert b"driver" in text(35) and text(2) == b"out of memory"
"""
    run_on_library(RUNTIMES[version], CUDA_HEADER, "cuda", "" if has_gpu() else without_a_driver)


def test_the_real_nccl():
    # No id is made and no communicator started: NCCL would listen on a network interface.
    program = """
assert library.ncclGetVersion(byref(number)) == 0 and 21700 <= number.value < 30000
assert b"invalid usage" in text(5) and b"in progress" in text(7)
library.ncclGetLastError.restype = c_char_p
assert library.ncclGetLastError(None) == b""
"""
    run_on_library(NCCL, NCCL_HEADER, "nccl", program)


@pytest.mark.parametrize("version", CUDA)
def test_we_find_and_load_the_wheels(version, tmp_path):
    (tmp_path / "nvidia").mkdir()
    for folder in (CUDA[version], NCCL.parents[1]):
        (tmp_path / "nvidia" / folder.name).symlink_to(folder)
    command = [sys.executable, "-P", "-m", "kungfu.info"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    report = subprocess.check_output(command, env=environment, text=True, timeout=60)
    assert re.search(r"^NCCL: 2\.\d+\.\d+$", report, re.MULTILINE)
    assert f"libcudart.so.{version}" in report
    assert has_gpu() or "(CUDA error 35). The NVIDIA driver is missing" in report
