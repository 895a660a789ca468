"""The internal group object behind `kf.Group`, `Communicator` and the torch backend."""

from kungfu.collective.group._core import CLOSE_SECONDS, GroupCore
from kungfu.collective.group._joining import GroupOptions

__all__ = ["CLOSE_SECONDS", "GroupCore", "GroupOptions"]
