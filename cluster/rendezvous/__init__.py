"""How ranks swap addresses through a store, and report there how they ended."""

from kungfu.cluster.rendezvous._progress import (
    MONITOR_VARIABLE,
    Progress,
    read_progress,
    report_progress,
)
from kungfu.cluster.rendezvous._records import Round, Seat
from kungfu.cluster.rendezvous._rendezvous import Rendezvous
from kungfu.cluster.rendezvous._reports import loss_key, lost_reports, mark_exited, report_loss
from kungfu.cluster.rendezvous._served_store import ServedStore

__all__ = [
    "MONITOR_VARIABLE",
    "Progress",
    "Rendezvous",
    "Round",
    "Seat",
    "ServedStore",
    "loss_key",
    "lost_reports",
    "mark_exited",
    "read_progress",
    "report_loss",
    "report_progress",
]
