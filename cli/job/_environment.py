"""What each worker gets: its variables, and its share of the host's GPUs and CPUs."""

import os
import re
import time
from collections.abc import Sequence

from kungfu.cli.agent import WELL_KNOWN_VARIABLES
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.hosts import HostAgent
from kungfu.cli.job._auto_recover import monitored_run
from kungfu.cli.job._spec import JobSpec
from kungfu.cluster.environment import OUR_LAUNCHER, Job, threads_for
from kungfu.cluster.membership import JobRecord, WorkerEntry
from kungfu.cluster.rendezvous import MONITOR_VARIABLE
from kungfu.transport import join_address

_STRATEGY = "KUNGFU_ALLREDUCE_STRATEGY"
_FORWARDED = ("PYTHONPATH", "OMP_NUM_THREADS")
# These describe the launcher's own host, login or place in an outer job, not our workers'.
_NOT_FORWARDED = re.compile(
    r"KUNGFU_(JOB_SECRET|JOB_SECRET_FILE|HOST|RSH)"
    r"|_|HOST|HOSTNAME|HOSTTYPE|HOME|USER|LOGNAME|MAIL|SHELL|SHLVL|PWD|OLDPWD|TMPDIR|KRB5CCNAME"
    r"|(WAYLAND_)?DISPLAY|XAUTHORITY|STY|TMUX\w*|(SSH|DBUS|XDG_SESSION)_\w+|XDG_RUNTIME_DIR"
    r"|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|POD_(NAME|IP)|(OMPI|PMIX?|MPI|HYDRA)_\w+"
    r"|SLURMD_\w+|SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|\w+_ON_NODE|(CPU_BIND|TOPOLOGY)\w*)"
    r"|SLURM_(JOB|STEP)_GPUS|PBS_(NODENUM|TASKNUM|VNODENUM)"
)
# Linux refuses to start a program with one variable over 128 KiB.
_LONGEST_LIST = 100_000


def user_variables(options: LaunchOptions, agent: HostAgent) -> dict[str, str]:
    """What the user has workers get on top of the environment that their host gives them."""
    user_environ = {}
    if agent.is_remote:
        for name, value in os.environ.items():
            is_wanted = options.forward_all or name in _FORWARDED or name.startswith("KUNGFU_")
            if is_wanted and not _NOT_FORWARDED.fullmatch(name):
                user_environ[name] = value
        # A shell under ssh activates no virtual environment, so our folders go first.
        paths = [each.get("PATH", os.defpath) for each in (os.environ, agent.info["environment"])]
        user_environ["PATH"] = ":".join(dict.fromkeys(":".join(paths).split(":")))
    return user_environ | dict(options.exports)


def differing_variables(agent: HostAgent) -> list[str]:
    """The well-known variables in which a prepared host's workers differ from the launcher."""
    theirs = agent.info["environment"]
    return sorted(
        name
        for name in {*os.environ, *theirs} - agent.variables.keys()
        if WELL_KNOWN_VARIABLES.fullmatch(name) and os.environ.get(name) != theirs.get(name)
    )


def job_variables(
    options: LaunchOptions, spec: JobSpec, record: JobRecord, peers: Sequence[WorkerEntry]
) -> dict[str, str]:
    """What is the same for all `peers`."""
    exported = dict(options.exports)
    addresses = {host.name: host.address for host in record.hosts}
    lists = {
        "KUNGFU_INIT_PEERS": ",".join(
            join_address(addresses[peer.host], peer.port if spec.ports else 0) for peer in peers
        ),
        "KUNGFU_INIT_RUNNERS": ",".join(join_address(a, spec.port) for a in addresses.values()),
    }
    variables = {name: text if len(text) < _LONGEST_LIST else "" for name, text in lists.items()}
    variables |= {
        "KUNGFU_INIT_PROGRESS": "0",
        "KUNGFU_CONFIG_SERVER": options.config_url or "",
        "KUNGFU_ELASTIC_MODE": "reload" if record.policy.reload else "",
        "KUNGFU_ALLOW_NVLINK": "true" if options.allow_nvlink else "false",
        _STRATEGY: options.strategy or exported.get(_STRATEGY, "AUTO"),
        "KUNGFU_JOB_START_TIMESTAMP": str(options.start_time),
        "WORLD_SIZE": str(len(peers)),
        "ROLE_WORLD_SIZE": str(len(peers)),
        "ROLE_NAME": exported.get("ROLE_NAME", "default"),
        "GROUP_WORLD_SIZE": str(len({peer.host for peer in peers})),
        # Frameworks then see torchrun. By the prefix, our own ranks do not.
        "TORCHELASTIC_RUN_ID": f"{OUR_LAUNCHER}-{spec.job_id}",
        "TORCHELASTIC_RESTART_COUNT": str(record.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(record.policy.restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 serves MASTER_PORT.
        MONITOR_VARIABLE: monitored_run(options, record),
    }
    # A script that meets there cannot be joined later, but it can be started over.
    is_whole = record.policy.restarts and not any(peer.is_joiner for peer in peers)
    if (record.policy.is_fixed or is_whole) and (first := record.host_of(peers[0])):
        # For scripts that also use torch.distributed. An inherited pair belongs to another job.
        variables["MASTER_ADDR"] = exported.get("MASTER_ADDR", first.address)
        variables["MASTER_PORT"] = exported.get("MASTER_PORT", str(first.free_port))
    if options.tuning:
        variables["KUNGFU_TUNING"] = options.tuning
    if options.stall_warning:
        variables["KUNGFU_STALL_WARNING"] = f"{options.stall_warning:.9f}"
    if options.call_timeout:
        variables["KUNGFU_TIMEOUT"] = f"{options.call_timeout:.9f}"
    if options.family:
        variables["KUNGFU_IP_FAMILY"] = "6" if options.family.name == "AF_INET6" else "4"
    return variables


def worker_variables(
    options: LaunchOptions, spec: JobSpec, agent: HostAgent, job: Job, slot: int, neighbours: int
) -> dict[str, str]:
    """What is one worker's own. `neighbours` counts the workers that share its machine's CPUs."""
    info = agent.info
    inherited = {**info["environment"], **agent.variables}
    gpu = gpu_for(slot, inherited.get("CUDA_VISIBLE_DEVICES"))
    variables = {
        **job.to_environ(),
        "KUNGFU_JOB_SECRET_FILE": "",
        "KUNGFU_PARENT_ID": join_address(job.host, spec.port),
        "KUNGFU_PROC_START_TIMESTAMP": str(int(time.time())),
        "KUNGFU_CUDA_VISIBLE_DEVICES": gpu,
        "RANK": str(job.rank),
        "ROLE_RANK": str(job.rank),
        "LOCAL_RANK": str(slot),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": inherited.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        "LOCAL_WORLD_SIZE": str(job.local_size),
        "PYTHONUNBUFFERED": dict(options.exports).get("PYTHONUNBUFFERED", "1"),
    }
    if not options.allow_nvlink:
        variables["CUDA_VISIBLE_DEVICES"] = gpu
    if not inherited.get("OMP_NUM_THREADS") and (job.size > 1 or info["cpu_quota"]):
        threads = threads_for(neighbours, len(info["cpus"]), info["cpu_quota"])
        variables["OMP_NUM_THREADS"] = str(threads)
    return variables


def gpu_for(slot: int, visible: str | None) -> str:
    """The slot's entry of `CUDA_VISIBLE_DEVICES`, or -1, which hides every GPU."""
    if visible is None:
        return str(slot)
    entries = [entry.strip() for entry in visible.split(",")][: slot + 1]
    # CUDA itself stops reading the list at the first entry that is no device.
    valid = all(entry.isdigit() or entry.startswith(("GPU-", "MIG-")) for entry in entries)
    return entries[slot] if valid and slot < len(entries) else "-1"


def cpus_for(slot: int, slots: int, cpus: Sequence[int]) -> list[int]:
    """An even, contiguous share. With more slots than CPUs, neighbours share one."""
    start = slot * len(cpus) // slots
    return list(cpus[start : max(start + 1, (slot + 1) * len(cpus) // slots)])
