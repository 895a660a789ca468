"""Works out a process's place in its job from the environment, whoever launched it."""

import re
import zlib

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment import _launchers as launchers
from kungfu.cluster.environment._job import UNNAMED_JOB, Job
from kungfu.cluster.environment._launchers import BY_HAND, KUNGFU_RUN, LauncherProfile
from kungfu.cluster.environment._own_address import outward_address, own_address
from kungfu.cluster.environment._settings import read_family
from kungfu.cluster.environment._slurm import first_node_address
from kungfu.cluster.environment._variables import Environ, read_integer, read_text
from kungfu.cluster.stores._url import StoreUrl, parse_store_url
from kungfu.transport import join_address
from kungfu.transport.addresses import loopback
from kungfu.transport.secret import read_secret

# All addresses go in one value of the store, which holds this many of the longest kind.
MAX_JOB_SIZE = 8192
# Below the ports that Linux hands out by itself, and those of Kubernetes and PyTorch.
_STORE_PORTS = range(19000, 29000)
_HOW_TO_MEET = (
    "to tcp://HOST:PORT, with rank 0's host and a free port, or to file:///FOLDER, with a folder "
    "that all hosts share and a KUNGFU_JOB_ID for this job. To run alone, set KUNGFU_RANK=0 and "
    "KUNGFU_SIZE=1"
)
_HOW_TO_SET = {
    launchers.OPEN_MPI: " (mpirun -x NAME=VALUE)",
    launchers.MPICH: " (mpiexec -genv NAME VALUE)",
}


def discover_job(environ: Environ) -> Job:
    """The job that `environ` describes. With no launcher's variables, that is rank 0 of 1."""
    family = read_family(environ)
    environ = launchers.with_json_places(environ)
    launcher = launchers.find_launcher(environ)
    if launcher is None:
        if (read_integer(environ, "KUNGFU_SIZE") or 1) > 1:
            raise ConfigurationError("KUNGFU_SIZE is set, so KUNGFU_RANK must be set too.")
        job_id = read_text(environ, "KUNGFU_JOB_ID") or UNNAMED_JOB
        host = loopback(family)
        return Job(0, 1, host, 0, job_id, read_secret(environ), None, 0, 0, 1, launcher="none")
    if launcher is not KUNGFU_RUN and launchers.is_present(KUNGFU_RUN, environ):
        # These describe the outer job, of which our launcher is a single rank.
        outer = ("JOB_ID", "RENDEZVOUS", "SELF_SPEC", "INIT_CLUSTER_VERSION")
        environ = {**environ, **{f"KUNGFU_{name}": "" for name in outer}}

    rank, size, local_rank, local_size = _read_place(environ, launcher)
    one_host = size in (1, local_size)
    rendezvous = read_text(environ, "KUNGFU_RENDEZVOUS")
    if rendezvous is None and size > 1:
        rendezvous = _default_store(launcher, environ, one_host, family)
    try:
        url = parse_store_url(rendezvous) if rendezvous else None
    except ConfigurationError as error:
        raise ConfigurationError(f"KUNGFU_RENDEZVOUS: {error}") from None
    host, port = own_address(environ, url, one_host, family)
    return Job(
        rank=rank,
        size=size,
        host=host,
        port=port,
        job_id=_choose_job_id(environ, launcher, url if size > 1 else None, one_host),
        secret=read_secret(environ),
        rendezvous=rendezvous,
        version=read_integer(environ, "KUNGFU_INIT_CLUSTER_VERSION") or 0,
        local_rank=local_rank,
        local_size=local_size,
        launcher=launcher.name,
        launch=launcher.name_run(environ),
    )


def _default_store(launcher: LauncherProfile, environ: Environ, one_host: bool, family: int) -> str:
    """The URL that every rank works out alike from its launcher's variables."""
    is_pytorch = launcher in (launchers.TORCHRUN, launchers.PYTORCH_VARIABLES)
    host = read_text(environ, "MASTER_ADDR") if is_pytorch else None
    if host and (port := read_integer(environ, "MASTER_PORT")):
        if launcher is launchers.TORCHRUN:
            return f"torch://{join_address(host, port)}"
        # Kubeflow has told rank 0 "localhost", and the other pods its real name.
        if host == "localhost" and "KUBERNETES_SERVICE_HOST" in environ and not one_host:
            host = outward_address(family)
        # Our own store needs no PyTorch, and keeps out those who lack the secret.
        # Never MASTER_PORT, which the script may need, nor the next, which another job may.
        return f"tcp://{join_address(host, _STORE_PORTS[port % len(_STORE_PORTS)])}"
    if one_host and (run := launcher.name_run(environ) or read_text(environ, "KUNGFU_JOB_ID")):
        return f"unix://{run}"
    if launcher is launchers.SRUN:
        return f"tcp://{join_address(first_node_address(environ, family), _slurm_port(environ))}"
    raise ConfigurationError(
        f"The ranks of this job, started by {launcher.name}, do not know where to meet. Set "
        f"KUNGFU_RENDEZVOUS on every rank{_HOW_TO_SET.get(launcher, '')}: {_HOW_TO_MEET}."
    )


def _slurm_port(environ: Environ) -> int:
    if reserved := re.match("[0-9]+", read_text(environ, "SLURM_STEP_RESV_PORTS") or ""):
        return int(reserved[0])
    # The steps of one job, which often share nodes, get consecutive ports.
    job = zlib.crc32(environ.get("SLURM_JOB_ID", "").encode())
    return _STORE_PORTS[(job + int(environ["SLURM_STEP_ID"])) % len(_STORE_PORTS)]


def _choose_job_id(
    environ: Environ, launcher: LauncherProfile, url: StoreUrl | None, one_host: bool
) -> str:
    if given := read_text(environ, "KUNGFU_JOB_ID"):
        return given
    if url is None or not url.is_shared:
        return launcher.name_run(environ) or UNNAMED_JOB
    if unique := launcher.name_run_uniquely(environ, one_host):
        return unique
    raise ConfigurationError(
        f"Jobs share the store at {url}, and nothing tells this one from others. Set "
        "KUNGFU_JOB_ID: the same on every rank, and another for each job."
    )


def _read_place(
    environ: Environ, launcher: LauncherProfile
) -> tuple[int, int, int | None, int | None]:
    rank, size = read_integer(environ, launcher.rank), read_integer(environ, launcher.size)
    if rank is None or size is None:
        names = launcher.rank, launcher.size
        given, absent = reversed(names) if rank is None else names
        raise ConfigurationError(
            f"{given} is set, so {absent} must be set too. Then set KUNGFU_RENDEZVOUS on every "
            f"rank: {_HOW_TO_MEET}."
        )
    if not 1 <= size <= MAX_JOB_SIZE:
        raise ConfigurationError(
            f"{launcher.size} is {size}, but must be 1 to {MAX_JOB_SIZE}, the limit on a job's "
            "ranks. Start that many at most."
        )
    if rank >= size:
        raise ConfigurationError(
            f"{launcher.rank} is {rank}, but {launcher.size} is {size}: ranks run from 0 to "
            f"{size - 1}."
        )
    local_rank = read_integer(environ, launcher.local_rank)
    local_size = launcher.read_local_size(environ)
    if local_size is not None and not (local_rank or 0) < local_size <= size:
        raise ConfigurationError(
            f"{launcher.local_size} is {local_size}, but must be above {launcher.local_rank} "
            f"({local_rank or 0}) and at most {launcher.size} ({size})."
        )
    if launcher is BY_HAND and local_rank is None and local_size == size:
        local_rank = rank
    return rank, size, local_rank, local_size
