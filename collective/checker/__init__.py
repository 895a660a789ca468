"""Checks plans: one rank's for memory safety, and all ranks' together for the right result."""

from kungfu.collective.checker._proof import check_strategy
from kungfu.collective.checker._schedule import execution_order
from kungfu.collective.checker._validation import PlanError, validate_plan

__all__ = ["PlanError", "check_strategy", "execution_order", "validate_plan"]
