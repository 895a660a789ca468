"""Finds NCCL when it is first needed, and tells GPUs apart."""

import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from kungfu.native._cuda_arrays import checked
from kungfu.native._library import ffi, lib

_NAME = "libnccl.so.2"
_WHEEL_FILE = f"nvidia/nccl/lib/{_NAME}"
# Only its non-blocking mode can be aborted safely, and 2.26 hangs at random in that mode.
_OLDEST_VERSION = 22700


class Nccl(NamedTuple):
    """The version of this process's NCCL, or else why it cannot be used."""

    version: str = ""
    problem: str = ""
    is_absent: bool = False  # or switched off: nothing is wrong


@functools.cache
def load_nccl() -> Nccl:
    """Adopts the first library that it finds. It needs no GPU."""
    named = os.environ.get("KUNGFU_NCCL", "").strip()
    if named.lower() in ("0", "false", "off", "no"):
        return Nccl(problem=f"KUNGFU_NCCL is {named}", is_absent=True)
    if named.lower() in ("1", "true", "on", "yes"):
        named = ""
    # PyTorch's comes first: it breaks if another copy is loaded.
    files = [_NAME, *(os.path.join(folder, _WHEEL_FILE) for folder in sys.path), _NAME]
    reason = ffi.new("char[]", 1024)
    for number, file in enumerate([named] if named else files):
        if code := lib.kf_nccl_load(os.fsencode(file), not named and not number, reason, 1024):
            return _describe(code)
    if named:
        return Nccl(
            problem=f"KUNGFU_NCCL is not NCCL's file: {os.fsdecode(ffi.string(reason))}. "
            f"Set it to the path of {_NAME}, or to 0, or unset it"
        )
    wheels = "`pip install nvidia-nccl-cu13`, or nvidia-nccl-cu12 for CUDA 12"
    return Nccl(problem=f"{_NAME} was not found. Run {wheels}", is_absent=True)


def _describe(code: int) -> Nccl:
    version = f"{code // 10000}.{code // 100 % 100}.{code % 100}"
    if code < _OLDEST_VERSION:
        return Nccl(problem=f"NCCL {version} cannot be aborted safely. Install 2.27 or later")
    if os.environ.get("NCCL_COMM_BLOCKING", "").strip() == "1":
        return Nccl(problem="NCCL cannot be aborted safely under NCCL_COMM_BLOCKING=1. Unset it")
    return Nccl(version)


def gpu_identity(device: int, rank: int) -> str:
    """A text that is the same on ranks which NCCL would refuse, for sharing a GPU."""
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "").strip() == "1":
        return f"rank {rank}"
    bus_id = ffi.new("char[]", 64)
    checked(lib.kf_device_bus_id(device, bus_id, len(bus_id)))
    machine = os.environ.get("NCCL_HOSTID") or Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{machine} {ffi.string(bus_id).decode()}"
