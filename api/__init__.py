"""KungFu: collective communication for distributed training.

    import kungfu as kf
    total = kf.all_reduce(x)

Names load on first use, so that the launcher and `kungfu.transport` do not pay for the rest.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kungfu import elastic as elastic
    from kungfu._core import Group as Group
    from kungfu._core import Handle as Handle
    from kungfu._core import Queue as Queue
    from kungfu._core._functions import *  # noqa: F403
    from kungfu.collective import CollectiveTimeoutError as CollectiveTimeoutError
    from kungfu.collective import MismatchError as MismatchError
    from kungfu.collective import NotSavedError as NotSavedError
    from kungfu.collective import PeerLostError as PeerLostError
    from kungfu.native import KungFuError as KungFuError

_CLASSES = {
    "kungfu._core": ["Group", "Handle", "Queue"],
    "kungfu.collective": [
        "CollectiveTimeoutError",
        "MismatchError",
        "NotSavedError",
        "PeerLostError",
    ],
    "kungfu.native": ["KungFuError"],
}
_FUNCTIONS = "kungfu._core._functions"

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "elastic":
            return import_module("kungfu.elastic")
        # Neither `from kungfu import cli` nor a look for a special attribute needs the names.
        if name == "__all__" or not (name.startswith("_") or find_spec(f"kungfu.{name}")):
            _load_names()
        if name not in globals():
            raise AttributeError(f"module 'kungfu' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        _load_names()
        return sorted(globals())

    def _load_names():
        public = {
            name: value
            for name, value in vars(import_module(_FUNCTIONS)).items()
            if not name.startswith("_") and getattr(value, "__module__", None) == _FUNCTIONS
        }
        for source, names in _CLASSES.items():
            public |= {name: getattr(import_module(source), name) for name in names}
        for name, value in [*public.items(), ("__all__", sorted(public))]:
            globals().setdefault(name, value)
        # While this hook exists, every `kf.name` takes the interpreter's slow path.
        globals().pop("__getattr__", None)
        # So `kf.elastic` must exist by then. It is cheap, since its own names load on first use.
        import_module("kungfu.elastic")
