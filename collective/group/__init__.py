"""The internal group object behind `kf.Group`, `Communicator` and the torch backend."""

from kungfu.collective.group._core import CLOSE_SECONDS as CLOSE_SECONDS
from kungfu.collective.group._core import GroupCore as GroupCore
from kungfu.collective.group._core import Subgroup as Subgroup
from kungfu.collective.group._joining import GroupOptions as GroupOptions
