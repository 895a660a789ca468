"""The `torch.distributed` backend "kungfu".

Every `import torch` runs `register`, by entry point, and fails if it does. So this module
imports nothing until a group is made.
"""

import logging
from typing import Any


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available():
            devices = ["cpu", "cuda"]
            dist.Backend.register_backend("kungfu", _create, extended_api=True, devices=devices)
    except Exception as error:
        # Not a warning, which a filter could turn into an error again.
        logging.getLogger("kungfu").warning("This PyTorch refused the kungfu backend: %r", error)


def _create(options: Any, backend_options: Any) -> Any:
    from kungfu._backend._process_group import ProcessGroupKungFu

    return ProcessGroupKungFu(options)
