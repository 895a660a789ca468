"""What each launcher tells its processes, and which of several nested ones to believe."""

import hashlib
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from kungfu.cluster.environment._job import OUR_LAUNCHER
from kungfu.cluster.environment._slurm import tasks_on_node
from kungfu.cluster.environment._variables import Environ, read_integer, read_text
from kungfu.cluster.hosts._process import read_stat, this_process
from kungfu.cluster.network._sockets import peer_credentials

# Slurm numbers its batch, interactive and other special steps from here.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class LauncherProfile:
    """The names of a launcher's variables, and how it names a run."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    # Set by this launcher alone, where others set `rank` too.
    marker: str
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
    for pid in _ancestors():
        with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
            if file.read().startswith(b"hydra_pmi_proxy"):
                return f"mpiexec-{pid}"
    with suppress(OSError, KeyError, ValueError):
        with socket.fromfd(int(environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as proxy:
            if pid := peer_credentials(proxy)[0]:
                return f"mpiexec-{pid}"
    return ""


def _name_srun(environ: Environ) -> str:
    return f"slurm-{environ.get('SLURM_JOB_ID', '')}.{environ['SLURM_STEP_ID']}"


_OUR_VARIABLES = ("KUNGFU_RANK", "KUNGFU_SIZE", "KUNGFU_LOCAL_RANK", "KUNGFU_LOCAL_SIZE")
KUNGFU_RUN = LauncherProfile(OUR_LAUNCHER, *_OUR_VARIABLES, marker="KUNGFU_INIT_CLUSTER_VERSION")
BY_HAND = LauncherProfile("hand", *_OUR_VARIABLES, marker="KUNGFU_RANK")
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
    "a launcher that sets WORLD_SIZE", *_TORCH_VARIABLES, marker="RANK", name_run=_name_by_port
)
OPEN_MPI = LauncherProfile(
    "mpirun",
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    marker="OMPI_COMM_WORLD_RANK",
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


def is_present(launcher: LauncherProfile, environ: Environ) -> bool:
    if not (read_text(environ, launcher.marker) and read_text(environ, launcher.rank)):
        return False
    return launcher is not SRUN or (read_integer(environ, SRUN.marker) or 0) < _FIRST_SPECIAL_STEP


def known_launchers(environ: Environ) -> list[LauncherProfile]:
    present = [launcher for launcher in _LAUNCHERS if is_present(launcher, environ)]
    if KUNGFU_RUN in present:
        present.remove(BY_HAND)
    return present


def innermost_launcher(environ: Environ, present: list[LauncherProfile]) -> LauncherProfile | None:
    if len(present) > 1:
        # Going up through our ancestors, the innermost launcher's variables vanish first.
        for inherited in _ancestor_environments():
            for launcher in present:
                names = (launcher.marker, launcher.rank, launcher.size)
                if any(inherited.get(name) != environ.get(name) for name in names):
                    return launcher
    return present[0] if present else None


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    with suppress(OSError):
        while pid > 0:
            yield pid
            pid = int(read_stat(str(pid))[1])


def _ancestor_environments() -> Iterator[dict[str, str]]:
    with suppress(OSError):
        for pid in _ancestors():
            with open(f"/proc/{pid}/environ", "rb") as file:
                entries = os.fsdecode(file.read()).split("\0")
            yield {name: value for name, _, value in (each.partition("=") for each in entries)}
