"""How a rank tells its parent that its function has ended, in a file in memory that both hold.

Unlike a pipe, a file takes a result of any size with no reader, and needs no end of input, which
a rank's own children could hold back.
"""

import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from kungfu.collective import PeerLostError

_HEADER = struct.Struct("??dq")  # whether it is written, and then an `Ending`


class Ending(NamedTuple):
    """Of several failures, the least is the one at fault."""

    is_victim: bool  # It failed only because it lost another rank.
    time: float
    status: int  # negative for a signal


class Report:
    """A header, and then a body. The header is written last."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def body(self, mode: str) -> BinaryIO:
        """Opens the body, with a position of its own."""
        file: BinaryIO = open(f"/proc/self/fd/{self.descriptor}", mode)  # type: ignore[assignment]
        file.seek(_HEADER.size)
        return file

    def ending(self) -> Ending | None:
        header = os.pread(self.descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        is_written, *fields = _HEADER.unpack(header)
        return Ending(*fields) if is_written else None

    @contextmanager
    def recording(self, on_error: Callable[[BaseException], object]) -> Iterator[None]:
        """For the rank: notes how the block ends, and exits if it fails."""
        try:
            yield
        except BaseException as error:
            when, status = time.monotonic(), 1
            if not isinstance(error, SystemExit):
                # Without the frame of this generator.
                on_error(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
            elif error.code is None or isinstance(error.code, int):
                status = error.code or 0
            else:
                print(error.code, file=sys.stderr)
            self._end(Ending(_comes_from_loss(error), when, status))
            raise SystemExit(status) from None
        self._end(Ending(False, time.monotonic(), 0))

    def _end(self, ending: Ending) -> None:
        os.pwrite(self.descriptor, _HEADER.pack(False, *ending), 0)
        os.pwrite(self.descriptor, b"\1", 0)


def _comes_from_loss(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        # Of an error in DDP's backward pass, PyTorch's C++ code keeps only the text.
        is_wrapped = type(error) is RuntimeError and f"{PeerLostError.__name__}: " in str(error)
        if is_wrapped or isinstance(error, PeerLostError):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
