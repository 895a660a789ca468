"""Strategies: pure functions from (collective, hosts, rank, root) to that rank's plan."""

from kungfu.collective.strategies._hosts import number_hosts
from kungfu.collective.strategies._plan import ELEMENTWISE
from kungfu.collective.strategies._strategy import (
    STRATEGY_NAMES,
    Strategy,
    StrategyChoice,
    auto_medium,
    resolve_strategy,
)

__all__ = [
    "ELEMENTWISE",
    "STRATEGY_NAMES",
    "Strategy",
    "StrategyChoice",
    "auto_medium",
    "number_hosts",
    "resolve_strategy",
]
