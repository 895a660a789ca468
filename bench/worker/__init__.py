"""The program that every contender's ranks run.

An MPI may run it in an environment that holds only NumPy and mpi4py. So, but for `_kungfu`,
`_training`, `_straggler` and `_elastic`, it imports nothing of `kungfu` outside `kungfu.bench`.
"""

from kungfu.bench.worker._buffers import Buffers, WrongResultError

__all__ = ["Buffers", "WrongResultError"]
