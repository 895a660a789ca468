"""`kf.launch`, in the parent and in the ranks.

Ranks are new interpreters, since OpenMP's pool, autograd's threads and CUDA do not survive a fork.
They never run the caller's script, as those of multiprocessing do. They get their function by
cloudpickle, since multiprocessing's `spawn` cannot find what a notebook defines.
"""

import linecache
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from kungfu._core._launching import _pickling
from kungfu._core._launching._job import Failure, LocalJob
from kungfu._core._launching._output import OutputRelay
from kungfu._core._launching._report import Report
from kungfu._core._world import join_world
from kungfu.native import KungFuError
from kungfu.native.formatting import brief
from kungfu.native.system_calls import die_with_parent, memfd_create

# The path comes first, since it may be what finds this package.
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[4:]; import {__name__}; "
    f"{__name__}.run_rank(*map(int, sys.argv[1:4]))"
)
_OUTPUT_VARIABLES = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}

_is_loading = False


def launch(fn: Callable[..., Any], n: int, args: Sequence[Any]) -> list[Any]:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {brief(fn)}. Write launch(fn, n, args=(x,)).")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of fn's arguments, as in (x,), not {brief(args)}.")
    if _is_loading:
        raise KungFuError(
            "A module calls launch() when it is imported, and the ranks import it to find their "
            "function. Move the call into a function, or into the main script."
        )
    relay = OutputRelay()
    job = LocalJob(n, "n", relay.copy)
    with relay, job:
        definitions = _start_ranks(job, relay, fn, args)
        failure = job.wait()
        relay.copy(0)
        if failure is not None:
            raise _error_of(failure, job.reports[failure.rank], definitions)
        return [_result_of(rank, each, definitions) for rank, each in enumerate(job.reports)]


def _start_ranks(job: LocalJob, relay: OutputRelay, fn: Any, args: Sequence[Any]) -> list[Any]:
    """Returns the definitions that went with the call."""
    with open(memfd_create("kungfu-call"), "wb") as call:
        # A notebook's cells are in no file, and tracebacks and `inspect` need their lines.
        sources = {name: x for name, x in linecache.cache.copy().items() if x[1:2] == (None,)}
        pickle.dump((sys.argv, sources), call)
        try:
            definitions = _pickling.dump_call((fn, args), call)
        except Exception as error:
            raise TypeError(
                f"The ranks cannot get fn, its args or a global that it uses: {error}. Make such "
                "objects inside fn."
            ) from error
        call.flush()
        path = [each for each in sys.path if isinstance(each, str)]
        for rank, report in enumerate(job.reports):
            files = call.fileno(), report.descriptor
            with ExitStack() as pipes:
                pipes.callback(os.close, stdout := relay.open_pipe("stdout"))
                pipes.callback(os.close, stderr := relay.open_pipe("stderr"))
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *map(str, [os.getpid(), *files]), *path],
                    env={**os.environ, **job.variables(rank), **_OUTPUT_VARIABLES},
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=files,
                    process_group=job.guard.pid,
                )
                job.processes.append(process)
    return definitions


def _result_of(rank: int, report: Report, definitions: list[Any]) -> Any:
    if report.ending() is None:
        raise KungFuError(f"rank {rank} ended its process before fn had returned.")
    with report.body("rb") as body:
        if not body.read(1):  # It called sys.exit(0).
            return None
        body.seek(-1, os.SEEK_CUR)
        try:
            return _pickling.load(body, definitions)
        except Exception as error:
            raise TypeError(
                f"The result of rank {rank} cannot be unpickled here: {error}. Return plain data."
            ) from error


def _error_of(failure: Failure, report: Report, definitions: list[Any]) -> BaseException:
    error, text, ending = None, "", report.ending()
    if ending and ending.status:
        with report.body("rb") as body, suppress(Exception):  # After sys.exit there is no body.
            text = pickle.load(body)
            error = _pickling.load(body, definitions)
    if not isinstance(error, BaseException):
        error = failure.as_error()
    # Not by setattr, which a frozen class refuses.
    vars(error).setdefault("rank", failure.rank)
    if text:
        vars(error).setdefault("__notes__", []).append(f"\nRaised on rank {failure.rank}:\n{text}")
    return error


def run_rank(parent: int, call_descriptor: int, report_descriptor: int) -> None:
    """The main function of a rank."""
    global _is_loading
    die_with_parent(parent)
    os.set_inheritable(report_descriptor, False)
    report, definitions = Report(report_descriptor), list[Any]()

    def send_error(error: BaseException) -> None:
        with report.body("wb") as body:
            pickle.dump("".join(traceback.format_exception(error)).rstrip(), body)
            _pickling.dump(_pickling.portable_error(error, definitions), body, definitions)

    with report.recording(send_error):
        # Opened anew, since the ranks would otherwise share one position.
        with open(f"/proc/self/fd/{call_descriptor}", "rb") as call:
            os.close(call_descriptor)
            sys.argv, sources = pickle.load(call)
            linecache.cache.update(sources)
            _is_loading = True
            (fn, args), definitions = _pickling.load_call(call)
            _is_loading = False
        join_world()
        result = fn(*args)
        with report.body("wb") as body:
            try:
                _pickling.dump(result, body, definitions)
            except Exception as error:
                raise TypeError(
                    f"The result of fn cannot be pickled: {error}. Return plain data."
                ) from error
