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
    from kungfu._core._functions import *  # noqa: F403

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
        found = vars(import_module(_FUNCTIONS))
        public = sorted(name for name in found if name[0] != "_" and _is_public(found[name]))
        for name in public:
            globals().setdefault(name, found[name])
        globals()["__all__"] = public
        # While this hook exists, every `kf.name` takes the interpreter's slow path.
        globals().pop("__getattr__", None)
        # So `kf.elastic` must exist by then. It is cheap, since its own names load on first use.
        import_module("kungfu.elastic")

    def _is_public(value):
        module = getattr(value, "__module__", "")
        if isinstance(value, type):
            return module.startswith("kungfu.")
        return module in (_FUNCTIONS, "kungfu.collective.handle")
