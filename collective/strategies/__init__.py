"""Strategies: pure functions from (collective, hosts, rank, root) to that rank's plan."""

from kungfu.collective.strategies._hosts import number_hosts as number_hosts
from kungfu.collective.strategies._hosts import ranks_by_host as ranks_by_host
from kungfu.collective.strategies._plan import Action as Action
from kungfu.collective.strategies._plan import Buffer as Buffer
from kungfu.collective.strategies._plan import Collective as Collective
from kungfu.collective.strategies._plan import Plan as Plan
from kungfu.collective.strategies._plan import Step as Step
from kungfu.collective.strategies._plan import dependencies as dependencies
from kungfu.collective.strategies._strategy import STRATEGY_NAMES as STRATEGY_NAMES
from kungfu.collective.strategies._strategy import Strategy as Strategy
from kungfu.collective.strategies._strategy import StrategyChoice as StrategyChoice
from kungfu.collective.strategies._strategy import auto_direct as auto_direct
from kungfu.collective.strategies._strategy import auto_medium as auto_medium
from kungfu.collective.strategies._strategy import compressed as compressed
from kungfu.collective.strategies._strategy import resolve_strategy as resolve_strategy
from kungfu.collective.strategies._tuning import Tuning as Tuning
from kungfu.collective.strategies._tuning import small_call_bytes as small_call_bytes
