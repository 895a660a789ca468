"""Checks plans: one rank's for memory safety, and all ranks' together for the right result."""

from kungfu.collective.checker._proof import check_strategy as check_strategy
from kungfu.collective.checker._schedule import execution_order as execution_order
from kungfu.collective.checker._validation import PlanError as PlanError
from kungfu.collective.checker._validation import validate_plan as validate_plan
