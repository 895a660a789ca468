"""Compiles a call's signature into the program that the C engine runs."""

from kungfu.collective.programs._compiler import Compiler as Compiler
from kungfu.collective.programs._compiler import strategy_label as strategy_label
from kungfu.collective.programs._nccl import NcclProgram as NcclProgram
from kungfu.collective.programs._program import Program as Program
