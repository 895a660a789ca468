"""Who is in the job. Each folder has an export list of its own."""

from kungfu.cluster._errors import (
    ConfigurationError,
    RendezvousError,
    StoreError,
    StoreUnreachableError,
)
from kungfu.cluster.stores import open_store

__all__ = [
    "ConfigurationError",
    "RendezvousError",
    "StoreError",
    "StoreUnreachableError",
    "open_store",
]
