"""What each launcher tells its processes, and which of several nested ones to believe."""

import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kungfu.cluster.environment._job import OUR_LAUNCHER
from kungfu.cluster.environment._slurm import tasks_on_node
from kungfu.cluster.environment._variables import Environ, read_integer, read_text
from kungfu.cluster.hosts._process import read_stat, this_process
from kungfu.cluster.network._sockets import peer_credentials

# Slurm numbers its batch, interactive and other special steps from here. Recent releases print
# those as negative numbers.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class LauncherProfile:
    """The names of a launcher's variables, and how it names a run."""

    name: str
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""
    # Set by this launcher alone, where others set `rank` too.
    marker: str = ""
    name_run: Callable[[Environ], str] = lambda environ: ""
    # The same on all ranks, and different where runs elsewhere may have the same name.
    origin: tuple[str, ...] = ()

    def name_run_uniquely(self, environ: Environ, one_host: bool) -> str:
        """A name that no live run on any cluster shares, or "" if the variables give none."""
        run = self.name_run(environ)
        origin = [environ.get(name, "") for name in self.origin]
        # MASTER_PORT alone names a run only where torchrun holds that port, and on that host.
        is_unnamed_torchrun = self is TORCHRUN and environ[self.marker] == "none"
        if self is PYTORCH_VARIABLES or (is_unnamed_torchrun and not one_host):
            return ""
        if one_host:
            origin.append(this_process().network)
        return run and f"{run}-{hashlib.sha256(ascii(origin).encode()).hexdigest()[:12]}"

    def read_local_size(self, environ: Environ) -> int | None:
        if self is not SRUN:
            return read_integer(environ, self.local_size)
        node = read_integer(environ, "SLURM_NODEID") or 0
        return tasks_on_node(environ.get(self.local_size, ""), node)


def _name_torchrun(environ: Environ) -> str:
    # Without --rdzv-id, the id of every run with a fixed address is "none".
    run = environ["TORCHELASTIC_RUN_ID"]
    return f"torchrun-{environ.get('MASTER_PORT', '') if run == 'none' else run}"


def _name_by_port(environ: Environ) -> str:
    port = read_text(environ, "MASTER_PORT")
    return f"master-{port}" if port else ""


def _name_open_mpi(environ: Environ) -> str:
    run = read_text(environ, "PMIX_NAMESPACE") or read_text(environ, "OMPI_MCA_ess_base_jobid")
    return f"mpirun-{run}" if run else ""


def _name_mpich(environ: Environ) -> str:
    """Names a run on one host after the proxy that starts its ranks, as Hydra gives no name."""
    if environ.get("MPI_LOCALNRANKS") != environ.get("PMI_SIZE"):
        return ""
    for pid, command in _read_from_ancestors("comm"):
        if command.startswith("hydra_pmi_proxy"):
            return f"mpiexec-{pid}"
    with suppress(OSError, KeyError, ValueError):
        with socket.fromfd(int(environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as proxy:
            if pid := peer_credentials(proxy)[0]:
                return f"mpiexec-{pid}"
    return ""


def _name_srun(environ: Environ) -> str:
    return f"slurm-{environ.get('SLURM_JOB_ID', '')}.{environ['SLURM_STEP_ID']}"


def _with_prefix(name: str, prefix: str) -> LauncherProfile:
    local = f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE"
    return LauncherProfile(name, f"{prefix}_RANK", f"{prefix}_SIZE", *local)


BY_HAND = _with_prefix("hand", "KUNGFU")
KUNGFU_RUN = replace(BY_HAND, name=OUR_LAUNCHER, marker="KUNGFU_INIT_CLUSTER_VERSION")
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
TORCHRUN = LauncherProfile(
    "torchrun",
    *_TORCH_VARIABLES,
    marker="TORCHELASTIC_RUN_ID",
    name_run=_name_torchrun,
    origin=("MASTER_ADDR", "MASTER_PORT"),
)
# As Kubeflow and many cloud services set them, with no store at MASTER_PORT.
PYTORCH_VARIABLES = LauncherProfile(
    "a launcher that sets WORLD_SIZE", *_TORCH_VARIABLES, name_run=_name_by_port
)
OPEN_MPI = replace(
    _with_prefix("mpirun", "OMPI_COMM_WORLD"),
    name_run=_name_open_mpi,
    # Before Open MPI 5 a run is a short number, but has this random key.
    origin=("OMPI_MCA_orte_precondition_transports",),
)
MPICH = LauncherProfile(
    "mpiexec",
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    marker="MPI_LOCALRANKID",
    name_run=_name_mpich,
)
SRUN = LauncherProfile(
    "srun",
    rank="SLURM_PROCID",
    size="SLURM_STEP_NUM_TASKS",
    local_rank="SLURM_LOCALID",
    local_size="SLURM_STEP_TASKS_PER_NODE",
    marker="SLURM_STEP_ID",
    name_run=_name_srun,
    origin=("SLURM_CLUSTER_NAME", "SLURM_STEP_NODELIST"),
)
# In the order in which they usually nest, innermost first.
_LAUNCHERS = (KUNGFU_RUN, BY_HAND, TORCHRUN, OPEN_MPI, MPICH, SRUN)

# Of the rest we know only how they tell a process its rank. Their variables are also set by
# wrappers and left over from outer jobs. So one counts only where it says that there are several
# ranks, and a launcher that we know better does not say the same.

# Some launchers give no size, and then the user does.
_NO_SIZE = "KUNGFU_SIZE"
_OF_PROCESSES = (
    PYTORCH_VARIABLES,
    _with_prefix("Horovod", "HOROVOD"),
    _with_prefix("MVAPICH", "MV2_COMM_WORLD"),
    _with_prefix("jsrun", "JSM_NAMESPACE"),
    _with_prefix("a PMI launcher", "PMI"),
    LauncherProfile("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
)
# These count only where nothing else does: the first few start a launcher on each host.
_LAST_RESORTS = (
    LauncherProfile("TF_CONFIG's launcher", "the task in TF_CONFIG", "the size of TF_CONFIG"),
    LauncherProfile("SageMaker", "the place of SM_CURRENT_HOST", "the size of SM_HOSTS"),
    LauncherProfile("AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"),
    LauncherProfile("SkyPilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
    LauncherProfile("PALS", "PALS_RANKID", _NO_SIZE, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    LauncherProfile("aprun", "ALPS_APP_PE", _NO_SIZE),
    LauncherProfile("a PMIx launcher", "PMIX_RANK", _NO_SIZE),
)
_TENSORFLOW, _SAGEMAKER = _LAST_RESORTS[:2]


def is_present(launcher: LauncherProfile, environ: Environ) -> bool:
    if not all(read_text(environ, name) for name in (launcher.marker, launcher.rank) if name):
        return False
    if launcher is TORCHRUN:  # Our launcher sets its variables too.
        return not environ[launcher.marker].startswith(f"{OUR_LAUNCHER}-")
    if launcher is not SRUN:
        return True
    step = environ[SRUN.marker].strip()
    return step.isdecimal() and _number(environ, SRUN.marker) < _FIRST_SPECIAL_STEP


def find_launcher(environ: Environ) -> LauncherProfile | None:
    """The innermost of the launchers whose variables are set."""
    present = [launcher for launcher in _LAUNCHERS if is_present(launcher, environ)]
    if KUNGFU_RUN in present:
        present.remove(BY_HAND)
    elif BY_HAND not in present:
        present += _other_launchers(environ, present)
    if len(present) > 1:
        # Going up through our ancestors, the innermost launcher's variables vanish first.
        for _, entries in _read_from_ancestors("environ"):
            inherited = _parse_environ(entries)
            for launcher in present:
                names = filter(None, (launcher.marker, launcher.rank, launcher.size))
                if any(inherited.get(name) != environ.get(name) for name in names):
                    return launcher
    return present[0] if present else None


def digest_place(environ: Environ) -> str:
    """Stands for the rank and job that the variables give. It is "" if no launcher set any."""
    environ = with_json_places(environ)
    if (launcher := find_launcher(environ)) is None:
        return ""
    ours = "KUNGFU_JOB_ID", "KUNGFU_RENDEZVOUS", "KUNGFU_WORKER_ID"
    values = [environ.get(name) for name in (launcher.marker, launcher.rank, launcher.size, *ours)]
    return hashlib.sha256(ascii([launcher.name, values]).encode()).hexdigest()[:16]


def first_environ_of(pid: int) -> Environ:
    """The variables with which a process began, or none if we may not read them."""
    with suppress(OSError):
        return _parse_environ(os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()))
    return {}


def _parse_environ(entries: str) -> Environ:
    return dict(entry.split("=", 1) for entry in entries.split("\0") if "=" in entry)


def with_json_places(environ: Environ) -> Environ:
    """Adds the ranks and sizes that launchers give as JSON, as if they were variables."""
    places: dict[str, int] = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        config = json.loads(environ["TF_CONFIG"])
        # Parameter servers and evaluators are no ranks.
        kinds, cluster = ("chief", "master", "worker"), config["cluster"]
        tasks = [(kind, index) for kind in kinds for index in range(len(cluster.get(kind, ())))]
        task = config["task"]["type"], int(config["task"]["index"])
        places |= {_TENSORFLOW.rank: tasks.index(task), _TENSORFLOW.size: len(tasks)}
    with suppress(ValueError, LookupError, TypeError):
        hosts = sorted(json.loads(environ["SM_HOSTS"]))
        places[_SAGEMAKER.size] = len(hosts)
        places[_SAGEMAKER.rank] = hosts.index(environ["SM_CURRENT_HOST"])
    if not places:
        return environ
    return {**environ, **{name: str(number) for name, number in places.items()}}


def _other_launchers(environ: Environ, known: list[LauncherProfile]) -> list[LauncherProfile]:
    """The launchers that started this process as one of several, beyond what `known` say."""
    sizes = {_number(environ, launcher.size) for launcher in known}
    found = []
    for launcher in _OF_PROCESSES:
        size = _number(environ, launcher.size)
        if size > 1 and size not in sizes and environ.get(launcher.rank):
            sizes.add(size)
            found.append(launcher)
    if known or found:
        return found
    # Half a description is enough, since it then ends in an error that names the other half.
    for launcher in (*_LAST_RESORTS, *_OF_PROCESSES):
        if _says_several(environ, launcher):
            return [launcher]
    return []


def _says_several(environ: Environ, launcher: LauncherProfile) -> bool:
    has_rank = bool(environ.get(launcher.rank))
    if launcher.size == _NO_SIZE:
        counts = [_number(environ, name) for name in (launcher.size, launcher.local_size)]
        return has_rank and max(_number(environ, launcher.rank) + 1, *counts) > 1
    # A batch script often exports WORLD_SIZE for its steps, and is itself alone.
    return _number(environ, launcher.size) > 1 and (has_rank or "SLURM_JOB_ID" not in environ)


def _number(environ: Environ, name: str) -> int:
    """The variable's number, or else 0, since a name as plain as RANK may mean something else."""
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def _read_from_ancestors(name: str) -> Iterator[tuple[int, str]]:
    """Each ancestor's id and its file /proc/PID/`name`, from our parent up, while we may read."""
    pid = os.getppid()
    with suppress(OSError):
        while pid > 0:
            yield pid, os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
            pid = int(read_stat(str(pid))[1])
