"""The name by which models that an earlier release pickled, with a SyncBatchNorm, know a class."""

from kungfu._core import ObjectIdentity

Identity = ObjectIdentity
