"""How ranks swap addresses through a store, and report there how they ended."""

from kungfu.cluster.rendezvous._participant import JoinTimer as JoinTimer
from kungfu.cluster.rendezvous._participant import Participant as Participant
from kungfu.cluster.rendezvous._progress import MONITOR_VARIABLE as MONITOR_VARIABLE
from kungfu.cluster.rendezvous._progress import TrainingProgress as TrainingProgress
from kungfu.cluster.rendezvous._progress import read_progress as read_progress
from kungfu.cluster.rendezvous._progress import report_progress as report_progress
from kungfu.cluster.rendezvous._records import RankClaim as RankClaim
from kungfu.cluster.rendezvous._records import RendezvousRound as RendezvousRound
from kungfu.cluster.rendezvous._rendezvous import Rendezvous as Rendezvous
from kungfu.cluster.rendezvous._reports import exited_ranks as exited_ranks
from kungfu.cluster.rendezvous._reports import forget_reports as forget_reports
from kungfu.cluster.rendezvous._reports import loss_key as loss_key
from kungfu.cluster.rendezvous._reports import lost_reports as lost_reports
from kungfu.cluster.rendezvous._reports import mark_exited as mark_exited
from kungfu.cluster.rendezvous._reports import report_loss as report_loss
