"""The environment of each worker."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._placement import Site
from kungfu.cli.job._resources import gpu_for, threads_for
from kungfu.cluster.environment import Job
from kungfu.transport import join_address

_STRATEGY = "KUNGFU_ALLREDUCE_STRATEGY"
_FORWARDED = ("PYTHONPATH", "OMP_NUM_THREADS")
# These describe the launcher's own host or place in an outer job, not our workers'.
_NOT_FORWARDED = ("KUNGFU_JOB_SECRET", "KUNGFU_JOB_SECRET_FILE", "KUNGFU_HOST", "KUNGFU_RSH")
# Linux refuses to start a program with one variable over 128 KiB.
_LONGEST_LIST = 100_000


def search_path(environment: Mapping[str, str]) -> str:
    return environment.get("PATH", os.defpath)


def chosen_by_user(options: Options, facts: Mapping[str, Any], remote: bool) -> dict[str, str]:
    """What workers get on top of the environment that their host gives them."""
    chosen = {}
    if remote:
        for name, value in os.environ.items():
            if name in _FORWARDED or (name.startswith("KUNGFU_") and name not in _NOT_FORWARDED):
                chosen[name] = value
        # A shell under ssh activates no virtual environment, so our folders go first.
        folders = f"{search_path(os.environ)}:{search_path(facts['environment'])}".split(":")
        chosen["PATH"] = ":".join(dict.fromkeys(folders))
    return chosen | dict(options.exports)


def port_of(slot: int, options: Options) -> int:
    return options.port_range[slot] if options.port_range else 0


def describe_job(
    options: Options, sites: Sequence[Site], addresses: Sequence[str], master_port: int, port: int
) -> dict[str, str]:
    """The variables that are the same for all workers. `port` is the launchers' own."""
    exported = dict(options.exports)
    peers = [
        join_address(address, port_of(slot, options))
        for site, address in zip(sites, addresses, strict=True)
        for slot in range(len(site.ranks))
    ]
    variables = describe_members(options, peers, [join_address(a, port) for a in addresses])
    # For scripts that also use torch.distributed. An inherited pair belongs to another job.
    variables["MASTER_ADDR"] = exported.get("MASTER_ADDR", addresses[0])
    variables["MASTER_PORT"] = exported.get("MASTER_PORT", str(master_port))
    return variables


def describe_members(
    options: Options, peers: Sequence[str], runners: Sequence[str]
) -> dict[str, str]:
    """The part of `describe_job` that elastic jobs have too."""
    lists = {"KUNGFU_INIT_PEERS": ",".join(peers), "KUNGFU_INIT_RUNNERS": ",".join(runners)}
    variables = {name: text if len(text) < _LONGEST_LIST else "" for name, text in lists.items()}
    variables |= {
        "KUNGFU_INIT_PROGRESS": "0",
        "KUNGFU_WORKER_ID": "",
        "KUNGFU_CONFIG_SERVER": options.config_url or "",
        "KUNGFU_ELASTIC_MODE": "",
        "KUNGFU_ALLOW_NVLINK": "true" if options.allow_nvlink else "false",
        _STRATEGY: options.strategy or dict(options.exports).get(_STRATEGY, "AUTO"),
        "KUNGFU_JOB_START_TIMESTAMP": str(options.start_time),
        "WORLD_SIZE": str(len(peers)),
    }
    if options.tuning:
        variables["KUNGFU_TUNING"] = options.tuning
    if options.stall_warning:
        variables["KUNGFU_STALL_WARNING"] = f"{options.stall_warning:.9f}"
    if options.call_timeout:
        variables["KUNGFU_TIMEOUT"] = f"{options.call_timeout:.9f}"
    if options.family:
        variables["KUNGFU_IP_FAMILY"] = "6" if options.family.name == "AF_INET6" else "4"
    return variables


def describe_worker(
    options: Options,
    job: Job,
    slot: int,
    facts: Mapping[str, Any],
    chosen: Mapping[str, str],
    port: int,
) -> dict[str, str]:
    assert job.local_size is not None
    inherited = {**facts["environment"], **chosen}
    gpu = gpu_for(slot, inherited.get("CUDA_VISIBLE_DEVICES"))
    variables = {
        **job.to_environ(),
        "KUNGFU_JOB_SECRET_FILE": "",
        "KUNGFU_PARENT_ID": join_address(job.host, port),
        "KUNGFU_PROC_START_TIMESTAMP": str(int(time.time())),
        "KUNGFU_CUDA_VISIBLE_DEVICES": gpu,
        "RANK": str(job.rank),
        "LOCAL_RANK": str(slot),
        "LOCAL_WORLD_SIZE": str(job.local_size),
        "PYTHONUNBUFFERED": dict(options.exports).get("PYTHONUNBUFFERED", "1"),
    }
    if not options.allow_nvlink:
        variables["CUDA_VISIBLE_DEVICES"] = gpu
    if not inherited.get("OMP_NUM_THREADS") and (job.size > 1 or facts["cpu_quota"]):
        threads = threads_for(facts["neighbours"], len(facts["cpus"]), facts["cpu_quota"])
        variables["OMP_NUM_THREADS"] = str(threads)
    return variables
