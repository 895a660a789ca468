"""A trace that the script starts and stops. As in Horovod, rank 0 writes it, of its own calls."""

import logging
import os
import threading
import uuid

import kungfu
from kungfu._core import _observing, leave_at_exit
from kungfu.native import Journal
from kungfu.native.timeline import Timeline

_PERIOD = 0.1


class _Trace:
    """Moves the journal's calls to a file, from a thread of its own."""

    def __init__(self, journal: Journal, timeline: Timeline) -> None:
        self._journal, self._timeline, self._reader = journal, timeline, journal.start_trace()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kungfu-timeline", daemon=True)
        timeline.begin(uuid.uuid4().hex)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._thread.join()  # It waits for nothing but the event.
        self._timeline.add(self._reader.read_updates(), [])
        self._journal.stop_trace()
        self._timeline.close()

    def _run(self) -> None:
        while not self._is_stopped.wait(_PERIOD):
            self._timeline.add(self._reader.read_updates(), [])


_running: list[_Trace] = []
os.register_at_fork(after_in_child=_running.clear)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Traces from now on, in place of any earlier trace. There are no cycles to mark."""
    path = os.fspath(file_path)
    stop_timeline()
    if kungfu.rank() != 0:
        return
    if _observing.journal is None:
        raise kungfu.KungFuError(
            "A timeline needs this rank's journal, and there was no memory for one. "
            "Raise ulimit -v and ulimit -f."
        )
    _running.append(_Trace(_observing.journal, Timeline(path, logging.getLogger("kungfu").warning)))
    leave_at_exit(_stop_at_exit)


def stop_timeline() -> None:
    """Returns once the file has every call that has ended. With no trace, it does nothing."""
    while _running:
        _running.pop().stop()


def _stop_at_exit(abort: bool) -> None:
    stop_timeline()
