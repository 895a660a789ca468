"""The program that every contender's ranks run.

An MPI may run it in an environment that holds only NumPy and mpi4py. So `_mpi`, and what it and
`__main__` import, use nothing of `kungfu` outside `kungfu.bench`.
"""

from kungfu.bench.worker._buffers import Buffers as Buffers
from kungfu.bench.worker._buffers import WrongResultError as WrongResultError
