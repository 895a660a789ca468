"""The journal and the metrics, by which others see into this process."""

from kungfu._core.observing._process import (
    add_router,
    current_journal,
    note_joined,
    note_joining,
    remove_router,
)

__all__ = ["add_router", "current_journal", "note_joined", "note_joining", "remove_router"]
