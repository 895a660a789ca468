"""`python -m kungfu.info` prints the versions that a bug report needs. It joins no job."""

import platform
from importlib import metadata

from kungfu.native import CudaError, load_runtime, selected_instructions

__all__ = ["main"]


def _installed(*distributions: str) -> str:
    """The version on record, because importing a framework takes seconds and can fail."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return "not installed"


def _versions() -> dict[str, str]:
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


def _cuda() -> str:
    """The file of CUDA's runtime, or why it is unavailable."""
    import psutil

    try:
        load_runtime()
    except (CudaError, ValueError) as error:
        return f"unavailable. {error}"
    # The file's name holds the version.
    mapped = (each.path for each in psutil.Process().memory_maps())
    return next((path for path in mapped if "libcudart" in path), "available")


def main() -> None:
    facts = _versions() | {
        "System": platform.platform(),
        "Instructions": selected_instructions(),
        "CUDA": _cuda(),
        "NCCL": "not used",
    }
    for name, value in facts.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
