"""Compiles a call's signature into the program that the C engine runs."""

from kungfu.collective.programs._compiler import Compiler, strategy_label
from kungfu.collective.programs._program import Program

__all__ = ["Compiler", "Program", "strategy_label"]
