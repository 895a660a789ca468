"""How a worker describes an exception to the job, which judges whether it can go on without it."""

import traceback
from pathlib import Path

from kungfu.cluster import StoreError
from kungfu.collective import CollectiveTimeoutError, PeerLostError

_KILLED = 128  # plus the signal, as a script's handler exits


def is_own_fault(error: BaseException) -> bool:
    """Whether the script raised it, and not in answer to a signal or a lost worker."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    if any(isinstance(each, PeerLostError | CollectiveTimeoutError | StoreError) for each in chain):
        return False
    if isinstance(error, SystemExit):
        return bool(error.code) and not (isinstance(error.code, int) and error.code > _KILLED)
    return isinstance(error, Exception)


def origin_of(error: BaseException) -> str:
    """The error's type and the line that raised it, which a bug shares on all workers."""
    places = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    where = "".join(f" at {Path(code.co_filename).name}:{line}" for code, line in places[-1:])
    return type(error).__name__ + where


def summary_of(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")[:300]
