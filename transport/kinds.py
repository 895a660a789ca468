"""The classes of traffic between routers."""

import enum

from kungfu.native import lib


class Kind(enum.IntEnum):
    """A class of traffic. Each has its own connection, so bulk data never delays control."""

    CONTROL = lib.KF_CONTROL
    COLLECTIVE = lib.KF_COLLECTIVE
    PEER_TO_PEER = lib.KF_PEER_TO_PEER


# A fourth kind of connection, which stays idle. Keepalive runs on it even while the others wait
# for a peer that is not reading.
WATCH: int = lib.KF_WATCH
