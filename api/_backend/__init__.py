"""The `torch.distributed` backend "kungfu".

Every `import torch` runs `register`, by entry point, and fails if it does. So this module
imports nothing until a group is made.
"""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("kungfu", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: Any) -> Any:
    from kungfu._backend._process_group import ProcessGroupKungFu

    return ProcessGroupKungFu(options)
