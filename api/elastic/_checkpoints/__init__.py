"""Commits on disk: writing them at an interval, and resuming from them.

`_checkpointer` decides when to write, and coordinates the ranks. It keeps files (`_file`) in a
folder (`_folder`), which it locks against other jobs (`_lock`). In an elastic job it also notes
the newest file in the membership record (`_newest`).
"""

from kungfu.elastic._checkpoints._checkpointer import (
    Checkpointer,
    CheckpointerStatus,
    LoadedCheckpoint,
    PendingWrite,
    require_all_or_none,
)
from kungfu.elastic._checkpoints._file import CheckpointContents, read_file
from kungfu.elastic._checkpoints._folder import read_newest

__all__ = [
    "CheckpointContents",
    "Checkpointer",
    "CheckpointerStatus",
    "LoadedCheckpoint",
    "PendingWrite",
    "read_file",
    "read_newest",
    "require_all_or_none",
]
