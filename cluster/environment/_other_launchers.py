"""Launchers of which we know only how they tell a process its rank.

Their variables are also set by wrappers and left over from outer jobs. So one counts only where it
says that there are several ranks, and a launcher that we know better does not say the same.
"""

import json
from contextlib import suppress

from kungfu.cluster.environment._launchers import PYTORCH_VARIABLES, LauncherProfile
from kungfu.cluster.environment._variables import Environ


def _launcher(
    name: str, rank: str, size: str, local: str = "", local_size: str = ""
) -> LauncherProfile:
    return LauncherProfile(name, rank, size, local, local_size, marker=rank)


# Some launchers give no size, and then the user does.
_NO_SIZE = "KUNGFU_SIZE"
_OF_PROCESSES = (
    PYTORCH_VARIABLES,
    *(
        _launcher(name, *(f"{prefix}_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
        for name, prefix in [
            ("Horovod", "HOROVOD"),
            ("MVAPICH", "MV2_COMM_WORLD"),
            ("jsrun", "JSM_NAMESPACE"),
            ("a PMI launcher", "PMI"),
        ]
    ),
    _launcher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
)
# These count only where nothing else does: the first few start a launcher on each host.
_LAST_RESORTS = (
    _launcher("TF_CONFIG's launcher", "the task in TF_CONFIG", "the size of TF_CONFIG"),
    _launcher("SageMaker", "the place of SM_CURRENT_HOST", "the size of SM_HOSTS"),
    _launcher("AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"),
    _launcher("SkyPilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
    _launcher("PALS", "PALS_RANKID", _NO_SIZE, "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    _launcher("aprun", "ALPS_APP_PE", _NO_SIZE),
    _launcher("a PMIx launcher", "PMIX_RANK", _NO_SIZE),
)
_TENSORFLOW, _SAGEMAKER = _LAST_RESORTS[:2]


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
    return {**environ, **{name: str(number) for name, number in places.items()}}


def other_launchers(environ: Environ, known: list[LauncherProfile]) -> list[LauncherProfile]:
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
