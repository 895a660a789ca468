"""Commits on disk: writing them at an interval, and resuming from them."""

from kungfu.elastic.checkpoints._checkpointer import Checkpoints, Due, Loaded, Standing, all_or_none
from kungfu.elastic.checkpoints._folder import read_newest
from kungfu.elastic.checkpoints._options import FieldNames, LoadOptions, refuse_pickles

__all__ = [
    "Checkpoints",
    "Due",
    "FieldNames",
    "LoadOptions",
    "Loaded",
    "Standing",
    "all_or_none",
    "read_newest",
    "refuse_pickles",
]
