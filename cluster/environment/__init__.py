"""Reads a process's place in its job, and its settings, from the environment."""

from kungfu.cluster.environment._discovery import MAX_JOB_SIZE as MAX_JOB_SIZE
from kungfu.cluster.environment._discovery import discover_job as discover_job
from kungfu.cluster.environment._job import OUR_LAUNCHER as OUR_LAUNCHER
from kungfu.cluster.environment._job import UNNAMED_JOB as UNNAMED_JOB
from kungfu.cluster.environment._job import Job as Job
from kungfu.cluster.environment._job import threads_for as threads_for
from kungfu.cluster.environment._launchers import digest_place as digest_place
from kungfu.cluster.environment._launchers import first_environ_of as first_environ_of
from kungfu.cluster.environment._settings import Settings as Settings
from kungfu.cluster.environment._settings import make_router as make_router
from kungfu.cluster.environment._settings import read_encrypt as read_encrypt
from kungfu.cluster.environment._slurm import expand_nodes as expand_nodes
from kungfu.cluster.environment._slurm import tasks_on_node as tasks_on_node
from kungfu.cluster.environment._variables import parse_duration as parse_duration
from kungfu.cluster.environment._variables import read_integer as read_integer
