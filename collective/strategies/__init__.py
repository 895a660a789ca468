"""Strategies: pure functions from (collective, hosts, rank, root) to that rank's plan."""

from kungfu.collective.strategies._hosts import number_hosts, ranks_by_host
from kungfu.collective.strategies._plan import Action, Buffer, Collective, Plan, Step, dependencies
from kungfu.collective.strategies._strategy import (
    STRATEGY_NAMES,
    Strategy,
    StrategyChoice,
    auto_medium,
    resolve_strategy,
)
from kungfu.collective.strategies._tuning import Tuning, small_call_bytes

__all__ = [
    "STRATEGY_NAMES",
    "Action",
    "Buffer",
    "Collective",
    "Plan",
    "Step",
    "Strategy",
    "StrategyChoice",
    "Tuning",
    "auto_medium",
    "dependencies",
    "number_hosts",
    "ranks_by_host",
    "resolve_strategy",
    "small_call_bytes",
]
