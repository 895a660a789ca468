"""The internal group object behind `kf.Group`, `Communicator` and the torch backend."""

from kungfu.collective.group._core import CLOSE_SECONDS, GroupCore

__all__ = ["CLOSE_SECONDS", "GroupCore"]
