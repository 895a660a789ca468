"""Training that grows, shrinks and survives crashes."""

from kungfu.elastic._sampler import Sampler
from kungfu.elastic._state import PerRank, State
from kungfu.elastic._tasks import TaskQueue

__all__ = ["PerRank", "Sampler", "State", "TaskQueue"]
