"""Refuses a version of a framework that lacks a private name which KungFu relies on."""

import dis
import inspect
from pkgutil import resolve_name
from typing import Any


def require_names(framework: Any, tested_version: str, names: dict[str, list[str]]) -> None:
    """Takes the names by their owner's dotted path. It builds nothing, so no device is started."""
    missing = [f"{path}.{name}" for path in names for name in names[path] if not _has(path, name)]
    if missing:
        raise version_error(framework, tested_version, ", ".join(missing))


def version_error(framework: Any, tested_version: str, missing: str) -> ImportError:
    return ImportError(
        f"KungFu needs {missing}, which {framework.__name__} {framework.__version__} lacks. "
        f"Install {framework.__name__} {tested_version}, with which KungFu is tested."
    )


def _has(path: str, name: str) -> bool:
    """Whether the owner has the attribute, or is a class with a method that sets it."""
    try:
        owner = resolve_name(path)
    except (ImportError, AttributeError):
        return False
    members = [x for base in getattr(owner, "__mro__", ()) for x in vars(base).values()]
    methods = (inspect.unwrap(x).__code__ for x in members if inspect.isfunction(x))
    steps = (x for code in methods if name in code.co_names for x in dis.get_instructions(code))
    return hasattr(owner, name) or any((x.opname, x.argval) == ("STORE_ATTR", name) for x in steps)
