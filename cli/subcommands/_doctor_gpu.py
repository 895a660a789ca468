"""The ranks of `kungfu-ctl doctor --gpu`. They check calls on GPU arrays, until one check fails."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import kungfu as kf
from kungfu.cli.subcommands._doctor_cuda import Array, Gpu, GpuArray
from kungfu.cli.subcommands._doctor_probe import report, report_start
from kungfu.native import TYPE_CODES, CudaError, KungFuError, load_nccl
from kungfu.native.formatting import count_text

_LARGE_BYTES, _TIMED_BYTES, _TIMED_CALLS = 3 << 20, 16 << 20, 4
# A round of calls has 18 arrays.
_MEMORY_BYTES = 20 * _LARGE_BYTES
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum
}  # fmt: skip
_ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}
_HOST_FIX = "Check that nvidia-smi shows the GPU free and in the default compute mode, and no Xid "
_HOST_FIX += "errors in dmesg. If so, report this, with the output of python -m kungfu.info."
_NCCL_FIX = "Try -x NCCL_SOCKET_IFNAME=<interface>, -x NCCL_P2P_DISABLE=1 or -x NCCL_IB_DISABLE=1, "
_NCCL_FIX += "and in a container a larger /dev/shm. KUNGFU_NCCL=0 lets jobs run without NCCL."


class _CheckError(Exception):
    pass


class _Case(NamedTuple):
    collective: str
    options: dict[str, Any]
    source: Array
    expected: Array | None  # None on a rank that gets no result


class _Checks:
    """Each public method is one check on the group, and returns what it has found."""

    def __init__(self, gpu: Gpu, group: kf.Group) -> None:
        self._gpu, self._group = gpu, group
        self._rank, self.size = group.rank(), group.size()
        self.nccl_use = group.nccl_use

    def first_call(self) -> str:
        return self._run([self._cases(1)[:1]])

    def blocking(self) -> str:
        return self._run([[case] for cases in self._rounds() for case in cases])

    def named(self) -> str:
        return self._run(self._rounds(), is_named=True)

    def reductions(self) -> str:
        index, cases = np.arange(4 * self.size + 1), []
        # So few differ from 1 that every order of reduction is exact.
        numbers = np.where(index % self.size == np.arange(self.size)[:, None], index % 4, 1)
        for name in TYPE_CODES:
            inputs = numbers.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
            for op, ufunc in _UFUNCS.items():
                if op != "avg" or inputs.dtype.kind not in "biu":
                    exact = ufunc.reduce(numbers) / (self.size if op == "avg" else 1)
                    expected = exact.astype(inputs.dtype)
                    cases.append([_Case("all_reduce", {"op": op}, inputs[self._rank], expected)])
        return self._run(cases)

    def messages(self) -> str:
        following, previous = (self._rank + 1) % self.size, (self._rank - 1) % self.size
        for count in (3, _LARGE_BYTES // 4):
            numbers = np.arange(count, dtype=np.int32)
            x, out = self._gpu.put(numbers + self._rank), self._gpu.put(numbers * 0)
            sending = self._group.send_async(x, following)
            self._group.recv(previous, out=out)
            sending.wait()
            _compare("recv", self._gpu.get(out), numbers + previous)
        return "2 messages through host memory"

    def mismatch(self) -> str:
        x = self._gpu.put(np.ones(1 + bool(self._rank), np.float32))
        try:
            self._group.all_reduce(x, out=x)
        except kf.MismatchError:
            return f"is an error. Then {self.first_call()}"
        raise _CheckError("all_reduce took arrays of different shapes")

    def speed(self) -> str:
        ones = np.ones(_TIMED_BYTES // 4, np.float32)
        x, out = self._gpu.put(ones), self._gpu.put(ones * 0)
        for calls in (1, _TIMED_CALLS):  # The first warms up.
            self._group.barrier()
            launches, start = self.nccl_use().calls, time.perf_counter()
            for _ in range(calls):
                self._group.all_reduce(x, out=out)
            self._gpu.synchronize()
            rate = calls * _TIMED_BYTES / (time.perf_counter() - start)
        _compare("all_reduce", self._gpu.get(out), ones * self.size)
        paths = self._paths(_TIMED_CALLS, launches)
        return f"about {rate / 1e9:.3g} GB/s for all_reduce of {_TIMED_BYTES >> 20} MiB, in {paths}"

    def leaving(self) -> str:
        kf.shutdown()
        return "in good order"

    def _rounds(self) -> list[list[_Case]]:
        return [self._cases(3), self._cases(_LARGE_BYTES // 4 // self.size + 1)]

    def _cases(self, length: int) -> list[_Case]:
        rank, size, root = self._rank, self.size, self.size - 1
        # Whole numbers with a prime period, which no block lines up with.
        base = (np.arange(size * length) % 4093 + 1).astype(np.float32).reshape(size, length)
        ranks = np.arange(size, dtype=np.float32)[:, None]
        x, total, rooted = base + rank, base * size + ranks.sum(), {"root": root}
        return [
            _Case("all_reduce", {}, x, total),
            _Case("reduce", rooted, x, total if rank == root else None),
            _Case("broadcast", rooted, x, base + root),
            _Case("all_gather", {}, x[0], base[0] + ranks),
            _Case("gather", rooted, x[0], base[0] + ranks if rank == root else None),
            _Case("scatter", rooted, x, base[rank] + root),
            _Case("reduce_scatter", {}, x, total[rank : rank + 1]),
            _Case("all_to_all", {}, x, base[rank] + ranks),
            _Case("scan", {}, x, base * (rank + 1) + ranks[: rank + 1].sum()),
        ]

    def _run(self, rounds: list[list[_Case]], *, is_named: bool = False) -> str:
        """Named calls of a round are open all at once. Odd ranks start them in reverse."""
        launches = self.nccl_use().calls
        for cases in rounds:
            handles, results = [], list[tuple[_Case, GpuArray, Array]]()
            for case in cases[:: -1 if self._rank % 2 else 1]:
                x, out = self._gpu.put(case.source), None
                if case.expected is not None:
                    out = self._gpu.put(np.zeros_like(case.expected))
                    results.append((case, out, case.expected))
                if is_named:
                    start = getattr(self._group, f"{case.collective}_async")
                    handles.append(start(x, out=out, name=case.collective, **case.options))
                else:
                    getattr(self._group, case.collective)(x, out=out, **case.options)
            kf.wait_all(handles)
            for case, out, expected in results:
                op = case.options.get("op", "")
                # NCCL divides before it adds, and so rounds once for each rank.
                slack = self.size * _ROUNDING.get(out.dtype.name, 2**-23) * (op == "avg")
                _compare(f"{case.collective} {op}".rstrip(), self._gpu.get(out), expected, slack)
        return self._paths(sum(map(len, rounds)), launches)

    def _paths(self, calls: int, launches_before: int) -> str:
        on_nccl = self.nccl_use().calls - launches_before
        counts = {f"on NCCL {load_nccl().version}": on_nccl, "through host memory": calls - on_nccl}
        return ", ".join(f"{count_text(n, 'call')} {path}" for path, n in counts.items() if n)


def _compare(call: str, actual: Array, expected: Array, slack: float = 0) -> None:
    is_right = abs(actual - expected) <= slack * abs(expected) if slack else actual == expected
    if not is_right.all():
        index = int(np.argmin(is_right))
        raise _CheckError(
            f"{call} of {actual.dtype}{list(actual.shape)} gave {actual.flat[index]} "
            f"for element {index}, which should be {expected.flat[index]}"
        )


def _check(name: str, run: Callable[[], str], fix: str) -> None:
    report_start(name, fix)
    try:
        report(name, run())
    except (_CheckError, KungFuError, OSError, ValueError) as error:
        found = f"on rank {os.environ['KUNGFU_RANK']}: {' '.join(str(error).split())}"
        fix = _HOST_FIX if isinstance(error, CudaError) else fix
        report(name, found, fix, is_cause=not isinstance(error, kf.PeerLostError))
        # Leaving in good order could wait for the GPU. The other ranks end once they miss this one.
        os._exit(0)


def main(path: str) -> None:
    """`path` is "host" or "nccl"."""
    checks: _Checks

    def start() -> str:
        nonlocal checks
        gpu, rank, size = Gpu(), kf.rank(), kf.size()
        gpu.reserve(_MEMORY_BYTES)
        checks = _Checks(gpu, kf.new_group(range(size)))
        found = checks.first_call()
        # That is no fault, and NCCL can still show that it works on each GPU.
        if checks.nccl_use().is_unsuited:
            skipped = f"NCCL was not checked, since {checks.nccl_use().problem}"
            report("between GPUs", skipped, note="Below, each rank is a group of its own.")
            checks = _Checks(gpu, kf.split(rank))
            found = checks.first_call()
        # Only the rank at fault knows all of the reason.
        problem = max(kf.all_gather_object(checks.nccl_use().problem), key=len)
        if path == "nccl" and not checks.nccl_use().calls:
            raise _CheckError(problem or "the call did not use NCCL")
        return found

    check = partial(_check, fix=_NCCL_FIX if path == "nccl" else _HOST_FIX)
    check("first call", start)
    check("blocking", checks.blocking)
    check("in any order", checks.named)
    check("reductions", checks.reductions)
    if checks.size > 1:
        check("send and recv", checks.messages)
        check("mismatch", checks.mismatch)
        check("speed", checks.speed)
    check("leaving", checks.leaving)


if __name__ == "__main__":
    main(sys.argv[1])
