"""Models, optimizers and other objects that only the script can make, and so are loaded in place.

An adapter saves and loads one such object. `_base` has the adapter for anything with a
`state_dict`. `_module` and `_training` have PyTorch's, and Keras registers its own.
"""

import sys
from typing import Any

from kungfu.elastic._snapshots._adapters._base import ObjectAdapter, ParameterNames

__all__ = ["ObjectAdapter", "ParameterNames", "adapter_for", "register_adapter"]

_registered: list[type[ObjectAdapter]] = []


def register_adapter(adapter: type[ObjectAdapter]) -> None:
    """Adds an adapter, which takes precedence over all earlier ones."""
    _registered.insert(0, adapter)


def adapter_for(x: Any) -> type[ObjectAdapter] | None:
    """The adapter class that handles `x`, if any does."""
    candidates = [*_registered]
    if "torch" in sys.modules:
        from kungfu.elastic._snapshots._adapters._module import ModuleAdapter
        from kungfu.elastic._snapshots._adapters._training import OptimizerAdapter, ScalerAdapter

        candidates += ModuleAdapter, OptimizerAdapter, ScalerAdapter
    candidates.append(ObjectAdapter)
    return next((each for each in candidates if each.handles(x)), None)
