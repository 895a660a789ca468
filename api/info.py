"""`python -m kungfu.info` prints the versions that a bug report needs. It joins no job."""

import os
import platform
from importlib import metadata

from kungfu.native import CudaError, load_nccl, load_runtime, selected_instructions

__all__ = ["cuda_runtime", "nccl_built", "versions"]


def _installed(*distributions: str) -> str:
    """The version on record, because importing a framework takes seconds and can fail."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return "not installed"


def versions() -> dict[str, str]:
    return {
        "KungFu": _installed("kungfu-collective"),
        "Python": platform.python_version(),
        "NumPy": _installed("numpy"),
        "PyTorch": _installed("torch"),
        "TensorFlow": _installed("tensorflow", "tensorflow-cpu", "tf-nightly"),
        "Keras": _installed("keras"),
        "JAX": _installed("jax"),
        "Ray": _installed("ray"),
    }


def cuda_runtime() -> str:
    """The file of CUDA's runtime. Raises `CudaError` or `ValueError` if it is unavailable."""
    import psutil

    name = os.path.basename(file := load_runtime())
    # The mapped file's name holds the whole version.
    mapped = (each.path for each in psutil.Process().memory_maps())
    return next((path for path in mapped if name in path), file)


def nccl_built() -> bool:
    """Whether this process can load an NCCL that GPU arrays may use. It needs no GPU."""
    return not load_nccl().problem


def main() -> None:
    try:
        cuda = cuda_runtime()
    except (CudaError, ValueError) as error:
        cuda = f"unavailable. {error}"
    facts = versions() | {
        "System": platform.platform(),
        "Instructions": selected_instructions(),
        "CUDA": cuda,
        "NCCL": load_nccl().version or f"unavailable, since {load_nccl().problem}.",
    }
    for name, value in facts.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
