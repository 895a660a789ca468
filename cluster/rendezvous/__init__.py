"""How ranks swap addresses through a store, and report there how they ended."""

from kungfu.cluster.rendezvous._participant import JoinTimer, Participant
from kungfu.cluster.rendezvous._progress import (
    MONITOR_VARIABLE,
    TrainingProgress,
    read_progress,
    report_progress,
)
from kungfu.cluster.rendezvous._records import RankClaim, RendezvousRound
from kungfu.cluster.rendezvous._rendezvous import Rendezvous
from kungfu.cluster.rendezvous._reports import (
    exited_ranks,
    forget_reports,
    loss_key,
    lost_reports,
    mark_exited,
    report_loss,
)

__all__ = [
    "MONITOR_VARIABLE",
    "JoinTimer",
    "Participant",
    "RankClaim",
    "Rendezvous",
    "RendezvousRound",
    "TrainingProgress",
    "exited_ranks",
    "forget_reports",
    "loss_key",
    "lost_reports",
    "mark_exited",
    "read_progress",
    "report_loss",
    "report_progress",
]
