"""Compiles a call's signature into the program that the C engine runs."""

from kungfu.collective.programs._blocks import Extent as Extent
from kungfu.collective.programs._choice import Choice as Choice
from kungfu.collective.programs._choice import Scheme as Scheme
from kungfu.collective.programs._choice import choose as choose
from kungfu.collective.programs._compiler import Compiler as Compiler
from kungfu.collective.programs._compiler import strategy_label as strategy_label
from kungfu.collective.programs._nccl import NcclProgram as NcclProgram
from kungfu.collective.programs._program import Program as Program
