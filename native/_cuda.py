"""Finds the CUDA runtime when it is first needed, and puts its errors into words."""

import functools
import os
import sys
from collections.abc import Iterator

from kungfu.native._errors import KungFuError
from kungfu.native._library import ffi, lib
from kungfu.native.cgroups import memory_limit

_NAMES = ("libcudart.so.13", "libcudart.so.12")
_WHEEL_FILES = ("nvidia/cu13/lib/libcudart.so.13", "nvidia/cuda_runtime/lib/libcudart.so.12")

_OWN_ERRORS = {
    lib.KF_CUDA_NOT_LOADED: "the CUDA runtime is not loaded.",
    lib.KF_CUDA_FORKED: (
        "this process was forked from one that had used CUDA, and CUDA does not survive a fork. "
        'Start it with the "spawn" method instead.'
    ),
    lib.KF_CUDA_NOT_DEVICE_MEMORY: (
        "CUDA does not know the array's address. Pass an array that is on a GPU and not freed."
    ),
    lib.KF_CUDA_CAPTURING: (
        "the array's stream is capturing a CUDA graph, which cannot hold communication. "
        "Make the call outside the capture."
    ),
    lib.KF_CUDA_PINNED_LIMIT: (
        "the GPU arrays in flight need more pinned host memory than KUNGFU_PINNED_BYTES allows "
        "(by default, half of the machine's memory). Raise it, or wait for earlier calls first."
    ),
    lib.KF_CUDA_WRONG_SUMS: (
        "known numbers came back wrong from a copy to the GPU, so no result could be trusted. "
        "Check the GPU and its driver."
    ),
    lib.KF_CUDA_CHECK_TIMED_OUT: "a small copy to the GPU did not end. Look for a stuck kernel.",
}
_ADVICE = {
    2: "Free some host or GPU memory, or keep fewer GPU arrays in flight.",
    34: "The driver library found is a stub: take its folder out of LD_LIBRARY_PATH.",
    35: (
        "The NVIDIA driver is missing, or older than this runtime needs. "
        "Install or update it; a container must be started with access to the GPUs."
    ),
    100: "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it.",
}


class CudaError(KungFuError):
    """A GPU array could not be used."""


def cuda_error_text(code: int) -> str:
    """The cause and, where known, the fix. `code` may be negated, as the C library returns it."""
    code = abs(code)
    if code in _OWN_ERRORS:
        return _OWN_ERRORS[code]
    text = lib.kf_cuda_error_string(code)
    return _describe(code, ffi.string(text).decode() if text else "unknown error")


def _describe(code: int, text: str) -> str:
    return f"{text} (CUDA error {code}). {_ADVICE.get(code, '')}".rstrip()


def may_have_gpu() -> bool:
    """False if this machine surely has none. It loads nothing."""
    nodes = "/dev/nvidiactl", "/dev/dxg", "/dev/nvgpu"  # Linux, WSL and Jetson
    return any(map(os.path.exists, nodes)) or bool(os.environ.get("KUNGFU_CUDA_RUNTIME"))


def _candidates() -> Iterator[tuple[str, bool]]:
    """Each library to try, and whether to use it only if it is already loaded."""
    yield from ((name, True) for name in _NAMES)
    yield from ((os.path.join(folder, file), False) for file in _WHEEL_FILES for folder in sys.path)
    yield from ((name, False) for name in _NAMES)
    for home in filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda")):
        yield from ((os.path.join(home, "lib64", name), False) for name in _NAMES)


def _pinned_limit() -> int:
    text = os.environ.get("KUNGFU_PINNED_BYTES", "").strip()
    if not text:
        return memory_limit() // 2
    if not text.isdecimal():
        raise ValueError(f"KUNGFU_PINNED_BYTES must be a whole number of bytes, not {text!r}.")
    return min(int(text), sys.maxsize)


@functools.cache
def load_runtime() -> str:
    """Adopts and names the first runtime that finds a GPU: a driver may be too old for some."""
    lib.kf_cuda_limit_pinned(_pinned_limit())
    named = os.environ.get("KUNGFU_CUDA_RUNTIME")
    buffer = ffi.new("char[]", 1024)
    failure = None
    for file, only_if_open in [(named, False)] if named else _candidates():
        code = -lib.kf_cuda_load(os.fsencode(file), only_if_open, buffer, len(buffer))
        if code == 0:
            return file
        reason = os.fsdecode(ffi.string(buffer))
        if code != lib.KF_CUDA_NOT_LOADED:
            failure = failure or f"The CUDA runtime {file} cannot start: {_describe(code, reason)}"
        elif named:
            failure = (
                f"KUNGFU_CUDA_RUNTIME is {named!r}, which is not a CUDA runtime: {reason}. "
                "Set it to the path of libcudart.so.12 or libcudart.so.13, or unset it."
            )
    raise CudaError(
        failure
        or "GPU arrays need the CUDA runtime, but neither libcudart.so.13 nor libcudart.so.12 was "
        "found. Run `pip install nvidia-cuda-runtime` (CUDA 13) or `pip install "
        "nvidia-cuda-runtime-cu12`, or set KUNGFU_CUDA_RUNTIME to the library's path."
    )
