"""Where ranks meet when another launcher started them, and KUNGFU_RENDEZVOUS is not set."""

import re
import zlib

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment import _launchers as launchers
from kungfu.cluster.environment._slurm import first_node_address
from kungfu.cluster.environment._variables import Environ, read_integer, read_text
from kungfu.cluster.network._interfaces import outward_address
from kungfu.transport import join_address

# Below the ports that Linux hands out by itself, and those of Kubernetes and PyTorch.
_STORE_PORTS = range(19000, 29000)
HOW_TO_MEET = (
    "to tcp://HOST:PORT, with rank 0's host and a free port, or to file:///FOLDER, with a folder "
    "that all hosts share and a KUNGFU_JOB_ID for this job. To run alone, set KUNGFU_RANK=0 and "
    "KUNGFU_SIZE=1"
)
_HOW_TO_SET = {
    launchers.OPEN_MPI: " (mpirun -x NAME=VALUE)",
    launchers.MPICH: " (mpiexec -genv NAME VALUE)",
}


def default_store(
    launcher: launchers.LauncherProfile, environ: Environ, one_host: bool, family: int
) -> str:
    """The URL that every rank works out alike from its launcher's variables."""
    is_pytorch = launcher in (launchers.TORCHRUN, launchers.PYTORCH_VARIABLES)
    host = read_text(environ, "MASTER_ADDR") if is_pytorch else None
    if host and (port := read_integer(environ, "MASTER_PORT")):
        if launcher is launchers.TORCHRUN:
            return f"torch://{join_address(host, port)}"
        # Kubeflow has told rank 0 "localhost", and the other pods its real name.
        if host == "localhost" and "KUBERNETES_SERVICE_HOST" in environ and not one_host:
            host = outward_address(family)
        # Never MASTER_PORT, which the script may need, nor the next, which another job may.
        return f"tcp://{join_address(host, _STORE_PORTS[port % len(_STORE_PORTS)])}"
    if one_host and (run := launcher.name_run(environ) or read_text(environ, "KUNGFU_JOB_ID")):
        return f"unix://{run}"
    if launcher is launchers.SRUN:
        return f"tcp://{join_address(first_node_address(environ, family), _slurm_port(environ))}"
    raise ConfigurationError(
        f"The ranks of this job, started by {launcher.name}, do not know where to meet. Set "
        f"KUNGFU_RENDEZVOUS on every rank{_HOW_TO_SET.get(launcher, '')}: {HOW_TO_MEET}."
    )


def _slurm_port(environ: Environ) -> int:
    if reserved := re.match("[0-9]+", read_text(environ, "SLURM_STEP_RESV_PORTS") or ""):
        return int(reserved[0])
    # The steps of one job, which often share nodes, get consecutive ports.
    job = zlib.crc32(environ.get("SLURM_JOB_ID", "").encode())
    return _STORE_PORTS[(job + int(environ["SLURM_STEP_ID"])) % len(_STORE_PORTS)]
