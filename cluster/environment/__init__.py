"""Reads a process's place in its job, and its settings, from the environment."""

from kungfu.cluster.environment._discovery import MAX_JOB_SIZE, discover_job
from kungfu.cluster.environment._job import OUR_LAUNCHER, UNNAMED_JOB, Job
from kungfu.cluster.environment._settings import Settings, make_router
from kungfu.cluster.environment._slurm import expand_nodes, tasks_on_node
from kungfu.cluster.environment._variables import parse_duration, read_integer

__all__ = [
    "MAX_JOB_SIZE",
    "OUR_LAUNCHER",
    "UNNAMED_JOB",
    "Job",
    "Settings",
    "discover_job",
    "expand_nodes",
    "make_router",
    "parse_duration",
    "read_integer",
    "tasks_on_node",
]
