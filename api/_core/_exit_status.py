"""Tells exit hooks how the script is ending, which Python itself does not."""

import ctypes
import gc
import os
import sys
from functools import cache

from kungfu.native import lib

_requested = 0


def uncaught_error() -> BaseException | None:
    """For exit hooks: the exception that ended the script, if one did."""
    return getattr(sys, "last_value", None)


def requested_status() -> int:
    """The status of the `SystemExit` that ended the script, or else 0."""
    return _requested


def note_exit(code: object) -> None:
    global _requested
    _requested = code if isinstance(code, int) else int(code is not None)


def is_raising() -> bool:
    """Whether an error or a failing `sys.exit` is being handled, as in a `finally` block."""
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


@cache
def watch_system_exit() -> None:
    """Notes `SystemExit.code` when the interpreter reads it, with no script left to run.

    A wrapper round `sys.exit` would miss `raise SystemExit(1)`, and `sys.exit(main())`, which
    looks the function up before the script joins.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))
    field = attributes["code"]

    def read_code(error: SystemExit) -> object:
        code = field.__get__(error)
        if sys._getframe().f_back is None:
            note_exit(code)
        return code

    attributes["code"] = property(read_code, field.__set__, field.__delete__, field.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        lib.kf_make_exit_raise_an_instance(id(sys.exit))


os.register_at_fork(after_in_child=lambda: note_exit(None))
