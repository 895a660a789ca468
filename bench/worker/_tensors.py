"""The harness's buffers as torch tensors, on the CPU or on this rank's GPU."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kungfu.bench.worker._buffers import Array, Buffers
from kungfu.bench.workload import Case


class Gpu:
    """A host's ranks take its GPUs in turn, and share them if there are too few."""

    def __init__(self) -> None:
        torch.cuda.init()  # It says why there is none.
        self.index = int(os.environ["RANK"]) % torch.cuda.device_count()
        torch.cuda.set_device(self.index)

    def describe(self) -> dict[str, str]:
        properties = torch.cuda.get_device_properties(self.index)
        return {"name": properties.name, "uuid": str(properties.uuid)}

    def new_buffers(self, case: Case, rank: int, size: int) -> Buffers:
        return _GpuBuffers(case, rank, size)

    def to_completion(self, calls: Callable[[], object]) -> Callable[[], object]:
        """Calls on CUDA tensors may return while their work is only queued."""
        return lambda: (calls(), torch.cuda.synchronize())


class _GpuBuffers(Buffers):
    """The calls get CUDA tensors, which are filled and checked through the host's arrays."""

    def __init__(self, case: Case, rank: int, size: int) -> None:
        super().__init__(case, rank, size, np.empty)
        is_in_place = self._output is self._input
        self._gpu_input, self.inputs = copy = _copy_to_gpu(self._input, self.inputs)
        self._gpu_output, self.outputs = (
            copy if is_in_place else _copy_to_gpu(self._output, self.outputs)
        )

    def refill(self) -> None:
        super().refill()
        self._gpu_input.copy_(as_tensor(self._input))

    def check(self, compressing_hosts: Sequence[int] = ()) -> None:
        as_tensor(self._output).copy_(self._gpu_output)
        super().check(compressing_hosts)


def _copy_to_gpu(pool: Array, arrays: list[Array]) -> tuple[Any, list[Any]]:
    on_gpu = as_tensor(pool).cuda()
    parts = on_gpu.split([array.size for array in arrays])
    return on_gpu, [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def as_tensor(array: Array) -> Any:
    """Shares the array's memory. What is already a tensor stays as it is."""
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array
