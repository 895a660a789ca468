"""Repeats a blocking call without cffi. The Python side of `src/python/shortcut.c`."""

from collections.abc import Callable, Hashable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, NamedTuple

from kungfu.native._library import __file__ as _path


class Shortcut(NamedTuple):
    """All that C needs to repeat one call. It reads the fields by position."""

    engine: int  # the address of a `kf_engine`
    program: int  # the address of a `kf_program`
    allocate: Callable[[], Any]  # makes the result when there is no `out`
    locate: Callable[[int, int], int] | None  # as `Arena.locate`
    wait: Callable[[int], object]  # takes over a call that is slow or has failed, by its address
    program_owner: object
    # A key holds only the identity of each dtype, so they must stay alive.
    dtypes: tuple[object, ...]


_loader = ExtensionFileLoader("kungfu.native._shortcut_library", _path)
_module = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=_loader.path))

# (tag, x, out) -> their key in a table of shortcuts, or None if they can have none.
shortcut_key: Callable[[Hashable, Any, Any], Hashable | None] = _module.shortcut_key
# (table, tag, x, out) -> the result, or None if no call was made.
repeat_call: Callable[[dict[Hashable, Shortcut], Hashable, Any, Any], Any] = _module.repeat_call
