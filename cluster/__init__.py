"""Who is in the job. Each folder has an export list of its own."""

from kungfu.cluster._errors import ConfigurationError, RendezvousError, StoreError
from kungfu.cluster.stores import open_store

__all__ = ["ConfigurationError", "RendezvousError", "StoreError", "open_store"]
