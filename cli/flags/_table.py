"""Every flag of the launch commands, with its help."""

import os
import re
import shlex
import socket

from kungfu.cli.flags._elastic_table import ELASTIC, KUNGFU_ELASTIC
from kungfu.cli.flags._options import LOG_LEVELS
from kungfu.cli.flags._parser import Flag, boolean, some_text, suggest, whole_number
from kungfu.cluster.environment import discover_job, parse_duration
from kungfu.cluster.hosts import parse_hosts, read_hostfile

# The rendezvous store holds every rank's address in one value.
MAX_RANKS = 8192

_port = whole_number(1, 65535)


def _port_range(text: str) -> range:
    first, dash, last = text.partition("-")
    if not dash or _port(first) > _port(last):
        raise ValueError("expected FIRST-LAST, such as 10000-11000")
    return range(int(first), int(last) + 1)


def _one_host(text: str) -> str:
    bare_ipv6 = text.count(":") > 1 and "[" not in text
    hosts = parse_hosts(f"[{text}]" if bare_ipv6 else text)
    if len(hosts) > 1:
        raise ValueError("expected one host, the one that this command runs on")
    return hosts[0].name


def _family(text: str) -> int:
    if text not in ("4", "6"):
        raise ValueError("expected 4 or 6")
    return socket.AF_INET if text == "4" else socket.AF_INET6


def _strategy(text: str) -> str:
    from kungfu.collective import STRATEGY_NAMES  # Here, because it is slow to import.

    name = text.upper().replace("-", "_")
    if name not in STRATEGY_NAMES:
        close = suggest(name, STRATEGY_NAMES)
        raise ValueError(f"{text!r} is not one of {', '.join(STRATEGY_NAMES)}.{close}")
    return name


def existing_file(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {text!r}")
    return path


def _export(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("expected NAME or NAME=VALUE, one variable for each -x")
    if name == "KUNGFU_JOB_SECRET" and equals:
        raise ValueError("every user can read a command line. Export the secret instead")
    if not equals and name not in os.environ:
        raise ValueError(f"{name} is not set. Export it, or write -x {name}=VALUE")
    return name, value if equals else os.environ[name]


def _command(text: str) -> list[str]:
    return shlex.split(some_text(text.strip()))


def store_url(text: str) -> str:
    try:
        discover_job({"KUNGFU_RANK": "0", "KUNGFU_SIZE": "1", "KUNGFU_RENDEZVOUS": some_text(text)})
    except ValueError as error:
        raise ValueError(str(error).removeprefix("KUNGFU_RENDEZVOUS: ")) from None
    return text


def job_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", text):
        raise ValueError("expected up to 64 letters, digits, dots, dashes and underscores")
    return text


def _interfaces(text: str) -> list[str]:
    return [some_text(name.strip()) for name in text.split(",")]


def _log_level(text: str) -> str:
    level = text.upper().removesuffix("ING")
    level = {"TRACE": "DEBUG", "FATAL": "ERROR"}.get(level, level)
    if level not in LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(LOG_LEVELS)}")
    return level


# fmt: off
SECTIONS = {
    "Where to run": [
        Flag("np n num-proc", "size", "N", whole_number(1, MAX_RANKS),
             "The number of workers in all (default 1), or at the start of an elastic job. They "
             "fill the hosts in order."),
        Flag("H hosts", "hosts", "HOST[:SLOTS[:PUBLIC]],...", parse_hosts,
             "The hosts, as in -H node1:4,10.0.0.2:4,[fd00::3]:4. Workers talk at HOST, and ssh "
             "connects to PUBLIC (default HOST). SLOTS defaults to 1. Without -H, all workers run "
             "on this machine."),
        Flag("hostfile machinefile", "hostfile", "FILE", read_hostfile,
             "Read the hosts from lines such as 'node1 slots=4' or 'node1:4'. Overrides -H."),
        Flag("self", "own_host", "HOST", _one_host,
             "Start only this host's workers, without ssh, as in -self node2. Run the same "
             "command on every host; they meet at the first one."),
        Flag("nic", "interface", "NAME", some_text,
             "Like -self, with the host that has this interface's address, as in -nic eth0."),
        Flag("network-interfaces network-interface", "network_interfaces", "NAME,...", _interfaces,
             "Workers talk at their host's address on the first of these interfaces that it has, "
             "as in -network-interfaces ib0,eth0, and not at HOST."),
        Flag("ip-family", "family", "4|6", _family,
             "Use only IPv4 or only IPv6, as in -ip-family 4 (default: each address in turn)."),
    ],
    "How workers find each other": [
        Flag("port", "port", "PORT", _port,
             "Where the first host's launcher listens, as in -port 38081. The default is 38080 "
             "with -self or -nic, and otherwise a free port."),
        Flag("port-range", "port_range", "FIRST-LAST", _port_range,
             "Give a host's workers the ports from FIRST up, as a firewall may need: "
             "-port-range 10000-11000. By default they take free ports."),
        Flag("rendezvous", "rendezvous", "URL", store_url,
             "Meet in this store: tcp://node1:4000, file:///shared/folder, redis://host:6379 or "
             "etcd://host:2379. By default the launcher is the store."),
        Flag("job-id", "job_id", "NAME", job_name,
             "Tell this job from others in the same store, as in -job-id resnet-7. "
             "Launchers that are started separately need it in a folder, Redis or etcd."),
        Flag("secret-file", "secret_file", "FILE", existing_file,
             "Read the job's secret from FILE, the same on every host. Launchers that are started "
             "separately default to KUNGFU_JOB_SECRET, or else to ~/.config/kungfu/secret."),
        Flag("start-timeout", "start_timeout", "DURATION", parse_duration,
             "Give up if the hosts are not all ready by then, as in -start-timeout 30s "
             "(default 5m)."),
    ],
    "Reaching other hosts": [
        Flag("u user", "user", "USER", some_text, "Log in as USER, as in -u ubuntu."),
        Flag("p ssh-port", "ssh_port", "PORT", _port, "The port of sshd, as in -p 2222."),
        Flag("i identity ssh-identity-file", "identity_file", "FILE", existing_file,
             "The private key for ssh, as in -i ~/.ssh/cluster."),
        Flag("rsh", "remote_shell", "COMMAND", _command,
             "Run 'COMMAND HOST SHELL-COMMAND' in place of ssh. Also the way to pass options: "
             "-rsh 'ssh -J gateway'."),
    ],
    "What workers get": [
        Flag("x", "exports", "NAME[=VALUE]", _export,
             "Set a variable for all workers, as in -x HF_HOME -x SEED=1. Remote workers get "
             "KUNGFU_*, PATH, PYTHONPATH and OMP_NUM_THREADS without it.", repeats=True),
        Flag("wdir", "directory", "FOLDER", some_text,
             "The working directory on every host, as in -wdir /data (default: the current one)."),
        Flag("strategy", "strategy", "NAME", _strategy,
             "The all-reduce algorithm: AUTO (default), RING, TREE, BINARY_TREE, "
             "BINARY_TREE_STAR, MULTI_BINARY_TREE_STAR, STAR, MULTI_STAR, CLIQUE or "
             "HALVING_DOUBLING."),
        Flag("tuning", "tuning", "FILE", existing_file,
             "The measurements by which AUTO chooses, as in -tuning tuning.json. It must be at "
             "the same path on every host."),
        Flag("allow-nvlink", "allow_nvlink", "", boolean,
             "Leave CUDA_VISIBLE_DEVICES alone. By default each worker sees only its own GPU."),
        Flag("affinity", "affinity", "", boolean,
             "Pin each worker to its own share of the host's CPUs."),
        Flag("t0", "start_time", "SECONDS", whole_number(0, 2**63 - 1),
             "The Unix time to give as the job's start, as in -t0 $(date +%s) (default now)."),
    ],
    "Time": [
        Flag("timeout", "timeout", "DURATION", parse_duration,
             "Stop the job after this long, as in -timeout 1h30m (default 0: never)."),
        Flag("delay", "delay", "DURATION", parse_duration,
             "Sleep this long before starting, as in -delay 500ms."),
    ],
    "Restarting": [
        Flag("auto-recover", "auto_recover", "DURATION", parse_duration,
             "Start the whole job again when a worker fails, or when a batch that the script "
             "reports with kungfu.cmd.monitor_batch_begin lasts longer, as in -auto-recover 10s."),
        Flag("reset-limit", "reset_limit", "N", whole_number(0, 2**31),
             "Give up after N restarts, or N recoveries of an elastic job, as in "
             "-reset-limit 20 (default: no limit)."),
    ],
    "Elastic jobs": ELASTIC,
    "Elastic jobs that follow a config": KUNGFU_ELASTIC,
    "Output": [
        Flag("v", "echo", "", boolean, "Show the workers' output (default). -v=false hides it."),
        Flag("q", "quiet", "", boolean,
             "Leave out the summary of arguments, environment and interfaces at the start."),
        Flag("logdir output-filename", "log_directory", "FOLDER", some_text,
             "Also write each worker's stdout and stderr to files there, as in -logdir logs."),
        Flag("logfile", "log_file", "FILE", some_text,
             "Also write the launcher's own messages to FILE within -logdir, as in "
             "-logfile run.log."),
        Flag("timeline timeline-filename", "timeline", "FILE", some_text,
             "Write every rank's calls as a Chrome trace, as in -timeline trace.json."),
        Flag("log-level", "log_level", "LEVEL", _log_level,
             "How much the launcher says: DEBUG, INFO (default), WARN or ERROR."),
        Flag("P", "ignored", "TEXT", str, "Accepted for old scripts, and ignored."),
    ],
    "For horovodrun's command lines": [
        Flag("verbose", "verbose", "", boolean, "The same as -log-level DEBUG."),
        Flag("stall-check-warning-time-seconds", "stall_warning", "SECONDS", parse_duration,
             "Set KUNGFU_STALL_WARNING for all workers. 0 leaves it alone."),
        Flag("stall-check-shutdown-time-seconds", "call_timeout", "SECONDS", parse_duration,
             "Set KUNGFU_TIMEOUT for all workers. 0 leaves it alone."),
        Flag("gloo mpi disable-cache autotune no-autotune", "ignored", "", boolean,
             "Ignored: they choose among parts of Horovod, and change no result."),
        Flag("fusion-threshold-mb cycle-time-ms cache-capacity", "ignored", "NUMBER", str,
             "Ignored likewise."),
    ],
}
# fmt: on

ELASTIC_ONLY = [*ELASTIC, *KUNGFU_ELASTIC]

# Variables that give a flag's default.
VARIABLES = {
    "KUNGFU_RENDEZVOUS": "rendezvous",
    "KUNGFU_JOB_ID": "job_id",
    "KUNGFU_IP_FAMILY": "family",
    "KUNGFU_ALLREDUCE_STRATEGY": "strategy",
    "KUNGFU_JOIN_TIMEOUT": "start_timeout",
    "KUNGFU_CONFIG_WAIT_RUNNER_TIMEOUT": "start_timeout",
    "KUNGFU_CONFIG_LOG_LEVEL": "log_level",
    "KUNGFU_USE_AFFINITY": "affinity",
    "KUNGFU_RSH": "remote_shell",
}

REFUSED = {
    "config-file": "give its settings as flags",
    "mpi-args": "no MPI is involved. Use -x for variables, and -affinity for binding",
    **dict.fromkeys(["check-build", "cb"], "every installation has every feature. Leave it out"),
}
