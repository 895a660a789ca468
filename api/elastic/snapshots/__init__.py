"""Copies of a State's fields, and how they are put back."""

from kungfu.elastic.snapshots._objects._adapters import Kind, register
from kungfu.elastic.snapshots._originals import Originals
from kungfu.elastic.snapshots._outline import Outliner
from kungfu.elastic.snapshots._references import release_unused
from kungfu.elastic.snapshots._snapshot import Snapshot
from kungfu.elastic.snapshots._stale import Replaced

__all__ = ["Kind", "Originals", "Outliner", "Replaced", "Snapshot", "register", "release_unused"]
