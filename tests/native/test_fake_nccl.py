"""The fake NCCL does notice broken rules. Otherwise the tests that use it would prove little."""

import os
import signal
import subprocess
import sys

# Two ranks on two devices of one process. Plain ctypes, because importing NumPy would be slower.
PROLOGUE = """
import ctypes as c, os, struct, time
cuda, nccl = c.CDLL(os.environ["KUNGFU_CUDA_RUNTIME"]), c.CDLL(os.environ["KUNGFU_NCCL"])
class Id(c.Structure): _fields_ = [("bytes", c.c_char * 128)]
def poll(comm, state=c.c_int()):
    while nccl.ncclCommGetAsyncError(comm, c.byref(state)) == 0 and state.value == 7: pass
def add(comm, source, target, count):
    assert nccl.ncclAllReduce(source, target, c.c_size_t(count), 7, 0, comm, None) == 7
a, b, x, y = (c.c_void_p() for _ in range(4))
nccl.ncclGetUniqueId(c.byref(id := Id()))
config = struct.pack("NII4iP", 40, 0xCAFEBEEF, 21700, 0, *[-(2**31)] * 3, 0)
for rank, comm, memory in (0, a, x), (1, b, y):
    cuda.cudaSetDevice(rank), cuda.cudaMalloc(c.byref(memory), c.c_size_t(16))
    nccl.ncclCommInitRankConfig(c.byref(comm), 2, id, rank, config)
poll(a), poll(b)
"""
MISTAKES = {
    "while the communicator was in progress": "add(a, x, x, 4), add(a, x, x, 4)",
    "same order": "add(a, x, x, 4), add(b, y, y, 3), poll(a), poll(b), time.sleep(30)",
    "one allocation of device 0": "add(a, x, y, 4)",
    "in-place form": "add(a, x, c.c_void_p(x.value + 4), 3)",
    "after Abort": "nccl.ncclCommAbort(a), poll(a)",
    "finished Finalize": "nccl.ncclCommFinalize(a), nccl.ncclCommDestroy(a)",
}


def test_broken_rules_end_the_process(fakes):
    environment = os.environ | fakes | {"CUDA_VISIBLE_DEVICES": "0,1"}
    for rule, mistake in MISTAKES.items():
        command = [sys.executable, "-S", "-c", PROLOGUE + mistake]
        result = subprocess.run(command, env=environment, capture_output=True, timeout=60)
        assert result.returncode == -signal.SIGABRT and rule in result.stderr.decode()
