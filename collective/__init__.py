"""Collective and peer-to-peer calls among a list of routers, and the plans that they run."""

from kungfu.collective._communicator import Communicator
from kungfu.collective._errors import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.collective.checker import PlanError, check_strategy
from kungfu.collective.p2p import NotSavedError
from kungfu.collective.strategies import (
    STRATEGY_NAMES,
    Action,
    Buffer,
    Collective,
    Plan,
    Step,
    Tuning,
)

__all__ = [
    "STRATEGY_NAMES",
    "Action",
    "Buffer",
    "Collective",
    "CollectiveTimeoutError",
    "Communicator",
    "MismatchError",
    "NotSavedError",
    "PeerLostError",
    "Plan",
    "PlanError",
    "Step",
    "Tuning",
    "check_strategy",
]
