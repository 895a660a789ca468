"""The `torch.distributed` backend "kungfu".

Every `import torch` runs `register`, by entry point, and fails if it does. So this module
imports nothing until a group is made.
"""

import logging
import os
from functools import wraps
from typing import Any


class _Plugins(dict[str, Any]):
    """PyTorch's table of backends. Some versions give "cpu:gloo" no name if it lists any."""

    def keys(self) -> Any:
        return {name: None for name in self if name != "KUNGFU"}.keys()


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available():
            devices = ["cpu", "cuda"]
            dist.Backend.register_backend("kungfu", _create, extended_api=True, devices=devices)
            if type(getattr(dist.Backend, "_plugins", None)) is dict:
                dist.Backend._plugins = _Plugins(dist.Backend._plugins)
            if os.environ.get("KUNGFU_WORKER_ID"):
                init = _elastic(dist.init_process_group)
                dist.init_process_group = dist.distributed_c10d.init_process_group = init
    except Exception as error:
        # Not a warning, which a filter could turn into an error again.
        logging.getLogger("kungfu").warning("This PyTorch refused the kungfu backend: %r", error)


def _elastic(original: Any) -> Any:
    """Wraps `init_process_group`, which would look for MASTER_ADDR before it asks a backend."""

    @wraps(original)
    def init_process_group(*given: Any, **named: Any) -> None:
        from kungfu._backend._elastic import init_in_worker

        init_in_worker(original, *given, **named)

    return init_process_group


def _create(options: Any, backend_options: Any) -> Any:
    import torch

    if torch.__version__ < "2.7.0a0":
        raise ImportError(
            f"The kungfu backend needs torch 2.7 or later, but this is {torch.__version__}, whose "
            'DDP would hang on it. Upgrade torch, or use the backend "gloo".'
        )
    from kungfu._backend._elastic import NoStore
    from kungfu._backend._joining import join, store_under
    from kungfu._backend._process_group import ProcessGroupKungFu
    from kungfu._backend._running._runner import GroupRunner

    if (store := store_under(options.store, NoStore)) is not None:
        return store.groups.create(options)
    session = join(options)
    return ProcessGroupKungFu(options, GroupRunner(session.core, session.leave))
