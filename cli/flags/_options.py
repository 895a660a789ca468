"""What a launch command is asked for: each option with its default, its flag and its help."""

import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from kungfu.cli.flags import _values as parse
from kungfu.cli.flags._parser import Flag, boolean, some_text, whole_number
from kungfu.cluster.environment import MAX_JOB_SIZE, parse_duration
from kungfu.cluster.hosts import Host, parse_hosts, read_hostfile
from kungfu.cluster.membership import MAX_ELASTIC_WORKERS
from kungfu.cluster.stores import RECONNECT_SECONDS

# Help shows the flags in the order of their options. These open a section.
_HEADINGS = {
    "size": "Where to run",
    "port": "How workers find each other",
    "user": "Reaching other hosts",
    "exports": "What workers get",
    "timeout": "Time",
    "max_restarts": "Restarting",
    "min_size": "Elastic jobs",
    "watch": "Elastic jobs that follow a config",
    "echo": "Output",
    "verbose": "For horovodrun's command lines",
}
_NEVER = 1e9  # Seconds.
_elastic_size = whole_number(1, MAX_ELASTIC_WORKERS)


def flag(default: object, *parts: Any, repeats: bool = False) -> Any:
    """An option's default, and then the parts of its `Flag`, but for the field."""
    return field(default=default, metadata={"parts": (*parts, repeats)})


# fmt: off
@dataclass
class LaunchOptions:
    arguments: Sequence[str]
    argv: Sequence[str] = ()
    always_ssh: bool = False
    link_timeout: float = 30.0

    size: int = flag(1, "np n num-proc", "N", whole_number(1, MAX_JOB_SIZE),
        "The number of workers in all (default 1), or at the start of an elastic job. They fill "
        "the hosts in order.")
    hosts: Sequence[Host] = flag((), "H hosts", "HOST[:SLOTS[:PUBLIC]],...", parse_hosts,
        "The hosts, as in -H node1:4,10.0.0.2:4,[fd00::3]:4. Workers talk at HOST, and ssh "
        "connects to PUBLIC (default HOST). SLOTS defaults to 1. Without -H, all workers run on "
        "this machine.")
    hostfile: Sequence[Host] = flag((), "hostfile machinefile", "FILE", read_hostfile,
        "Read the hosts from lines such as 'node1 slots=4' or 'node1:4', or from the file that "
        "PBS, LSF or Grid Engine gives a job. Overrides -H.")
    own_host: str | None = flag(None, "self", "HOST", parse.one_host,
        "Start only this host's workers, without ssh, as in -self node2. Run the same command on "
        "every host; they meet at the first one.")
    interface: str | None = flag(None, "nic", "NAME", some_text,
        "Like -self, with the host that has this interface's address, as in -nic eth0.")
    network_interfaces: Sequence[str] = flag(
        (), "network-interfaces network-interface", "NAME,...", parse.interfaces,
        "Workers talk at their host's address on the first of these interfaces that it has, as in "
        "-network-interfaces ib0,eth0, and not at HOST.", repeats=True)
    family: socket.AddressFamily = flag(socket.AF_UNSPEC, "ip-family", "4|6", parse.family,  # noqa: RUF009
        "Use only IPv4 or only IPv6, as in -ip-family 4 (default: each address in turn).")

    port: int | None = flag(None, "port", "PORT", parse.port,
        "Where the first host's launcher listens, as in -port 38081. The default is 38080 with "
        "-self or -nic, and otherwise a free port.")
    port_range: range | None = flag(None, "port-range", "FIRST-LAST", parse.port_range,
        "Give a host's workers the ports from FIRST up, as a firewall may need: -port-range "
        "10000-11000. By default they take free ports.")
    rendezvous: str | None = flag(None, "rendezvous", "URL", parse.store_url,
        "Meet in this store: tcp://node1:4000, file:///shared/folder, redis://host:6379 or "
        "etcd://host:2379. By default the launcher is the store.")
    job_id: str | None = flag(None, "job-id", "NAME", parse.job_name,
        "Tell this job from others in the same store, as in -job-id resnet-7. Launchers that are "
        "started separately need it in a folder, Redis or etcd.")
    secret_file: str | None = flag(None, "secret-file", "FILE", parse.existing_file,
        "Read the job's secret from FILE, the same on every host. Launchers that are started "
        "separately default to KUNGFU_JOB_SECRET, or else to ~/.config/kungfu/secret.")
    encrypt: bool | None = flag(None, "encrypt", "", boolean,
        "Encrypt what workers send between hosts, by TLS 1.3 keyed from the job's secret. The "
        "default is KUNGFU_ENCRYPT, or else off.")
    start_timeout: float = flag(300.0, "start-timeout", "DURATION", parse_duration,
        "Give up if the hosts are not all ready by then, as in -start-timeout 30s (default 5m).")

    user: str | None = flag(None, "u user", "USER", some_text, "Log in as USER, as in -u ubuntu.")
    ssh_port: int | None = flag(None, "p ssh-port", "PORT", parse.port,
        "The port of sshd, as in -p 2222.")
    identity_file: str | None = flag(
        None, "i identity ssh-identity-file", "FILE", parse.existing_file,
        "The private key for ssh, as in -i ~/.ssh/cluster.")
    remote_shell: Sequence[str] = flag(("ssh",), "rsh", "COMMAND", parse.command,
        "Run 'COMMAND HOST SHELL-COMMAND' in place of ssh. Also the way to pass options: -rsh "
        "'ssh -J gateway'.")

    exports: Sequence[tuple[str, str]] = flag((), "x", "NAME[=VALUE]", parse.export,
        "Set a variable for all workers, as in -x HF_HOME -x SEED=1. Remote workers get KUNGFU_*, "
        "PATH, PYTHONPATH and OMP_NUM_THREADS without it.", repeats=True)
    forward_all: bool = flag(False, "forward-env", "", boolean,
        "Give remote workers all of the launcher's variables, but for those that describe its own "
        "host or login.")
    input_rank: int | None = flag(None, "stdin", "RANK", whole_number(0, MAX_JOB_SIZE - 1),
        "Give the launcher's input to this rank, as in -stdin 0 for a debugger. The others read "
        "/dev/null.")
    directory: str | None = flag(None, "wdir", "FOLDER", some_text,
        "The working directory on every host, as in -wdir /data (default: the current one).")
    strategy: str | None = flag(None, "strategy", "NAME", parse.strategy,
        "The all-reduce algorithm: AUTO (default), RING, TREE, BINARY_TREE, BINARY_TREE_STAR, "
        "MULTI_BINARY_TREE_STAR, STAR, MULTI_STAR, CLIQUE or HALVING_DOUBLING.")
    tuning: str | None = flag(None, "tuning", "FILE", parse.existing_file,
        "The measurements by which AUTO chooses, as in -tuning tuning.json. It must be at the "
        "same path on every host.")
    allow_nvlink: bool = flag(False, "allow-nvlink", "", boolean,
        "Leave CUDA_VISIBLE_DEVICES alone. By default each worker sees only its own GPU.")
    affinity: bool = flag(False, "affinity", "", boolean,
        "Pin each worker to its own share of the host's CPUs.")
    start_time: int | None = flag(None, "t0", "SECONDS", whole_number(0, 2**63 - 1),
        "The Unix time to give as the job's start, as in -t0 $(date +%s) (default now).")

    timeout: float = flag(0.0, "timeout", "DURATION", parse_duration,
        "Stop the job after this long, as in -timeout 1h30m (default 0: never).")
    delay: float = flag(0.0, "delay", "DURATION", parse_duration,
        "Sleep this long before starting, as in -delay 500ms.")
    grace: float | None = flag(None, "grace-period shutdown-timeout", "DURATION", parse_duration,
        "The time that workers get between SIGTERM and SIGKILL (default 3s, or 30s if the "
        "launcher itself got SIGTERM).")

    max_restarts: int = flag(0, "max-restarts", "N", whole_number(0, 2**31),
        "Run the same command again on every host, up to N times, when a worker fails (default "
        "0). An elastic job does so once every worker that holds the state is lost.")
    auto_recover: float = flag(0.0, "auto-recover", "DURATION", parse_duration,
        "Start the whole job again when a worker fails, or when a batch that the script reports "
        "with kungfu.cmd.monitor_batch_begin lasts longer, as in -auto-recover 10s.")
    reset_limit: int | None = flag(None, "reset-limit", "N", whole_number(0, 2**31),
        "Give up after N restarts, or N recoveries of an elastic job, as in -reset-limit 20 "
        "(default: no limit).")

    min_size: int | None = flag(None, "min-np min-num-proc", "N", _elastic_size,
        "Go on while N workers are left, and below that wait for more (default 1, or -np with "
        "-host-discovery-script).")
    max_size: int | None = flag(None, "max-np max-num-proc", "N", _elastic_size,
        "Never have more than N workers (default: as many as there are slots).")
    discovery_script: str | None = flag(None, "host-discovery-script", "COMMAND", some_text,
        "Run a worker in each slot of the hosts that COMMAND prints, one HOST:SLOTS to a line, "
        "and follow its changes.")
    discovery_interval: float = flag(1.0, "discovery-interval", "DURATION", parse.at_least(0.05),
        "The pause between runs of that script (default 1s).")
    slots_per_host: int | None = flag(None, "slots-per-host slots", "N", parse.positive_count,
        "The slots of a discovered host that gives none (default 1), or without -H those of this "
        "machine.")
    replace: bool | None = flag(None, "replace", "", boolean,
        "Start a new worker for each one that is lost. It is on with -host-discovery-script.")
    cooldown: tuple[float, float] = flag(
        (10.0, 300.0), "blacklist-cooldown-range", "FIRST LONGEST", parse.cooldown,
        "From its third failure on, a host gets no new workers for a pause that doubles each time "
        "(default 10s 5m). 0 0 turns that off.")
    elastic_timeout: float | None = flag(None, "elastic-timeout", "DURATION", parse_duration,
        "How long the job may wait below -min-np, and a new worker may take to get ready (default "
        "-start-timeout).")
    leave_timeout: float = flag(60.0, "leave-timeout", "DURATION", parse_duration,
        "After SIGTERM, stop the workers that have not left by then (default 1m).")
    once: bool = flag(False, "once", "", boolean,
        "Exit with 0 only if the job has finished, and do not start one that has.")
    heartbeat_timeout: float = flag(0.0, "heartbeat-timeout", "DURATION", parse.at_least(1),
        "Go on without a launcher that is silent for this long (default 3s more than "
        "KUNGFU_LINK_TIMEOUT).")

    watch: bool = flag(False, "w", "", boolean,
        "An elastic job in KungFu's manner: workers take the ports from 10000 up, and a launcher "
        "that joins adds no worker by itself.")
    keep: bool = flag(False, "k", "", boolean,
        "With -w, stay until the job ends, even with no worker left on this host.")
    config_url: str | None = flag(None, "config-server", "URL", parse.config_url,
        "Run the workers that the config at URL lists, as in -config-server "
        "http://node1:9100/config or file:///shared/cluster.json.")
    config_port: int = flag(0, "builtin-config-port", "PORT", parse.port_or_zero,
        "Serve such a config at this port, under /config, and follow it.")
    init_version: int = flag(0, "init-version", "N", parse.version,
        "The number of the first membership (default 0). With -1, start no worker until asked.")
    elastic_mode: str = flag("", "elastic-mode", "MODE", parse.elastic_mode,
        "With reload, a planned change ends every worker and starts new ones, which get "
        "KUNGFU_INIT_PROGRESS.")
    debug_port: int = flag(0, "debug-port", "PORT", parse.port_or_zero,
        "Serve the job's memberships so far at this port of loopback, as JSON.")

    echo: bool = flag(True, "v", "", boolean,
        "Show the workers' output (default). -v=false hides it.")
    quiet: bool = flag(False, "q", "", boolean,
        "Leave out the summary of arguments, environment and interfaces at the start.")
    timestamps: bool = flag(False, "prefix-timestamp prefix-output-with-timestamp", "", boolean,
        "Put the date and time before each line that a worker shows.")
    log_directory: str | None = flag(None, "logdir output-filename log-dir", "FOLDER", some_text,
        "Also write each worker's stdout and stderr to files there, as in -logdir logs.")
    log_file: str | None = flag(None, "logfile", "FILE", some_text,
        "Also write the launcher's own messages to FILE within -logdir, as in -logfile run.log.")
    timeline: str | None = flag(None, "timeline timeline-filename", "FILE", some_text,
        "Write every rank's calls as a Chrome trace, as in -timeline trace.json.")
    log_level: str = flag("INFO", "log-level", "LEVEL", parse.log_level,
        "How much the launcher says: DEBUG, INFO (default), WARN or ERROR.")
    ignored_text: object = flag(None, "P", "TEXT", str, "Accepted for old scripts, and ignored.")

    verbose: bool = flag(False, "verbose", "", boolean, "The same as -log-level DEBUG.")
    stall_check: bool = flag(True, "stall-check", "", boolean,
        "Warn of calls that wait and of frozen workers (default). -no-stall-check does not.")
    stall_warning: float | None = flag(
        None, "stall-check-warning-time-seconds", "SECONDS", parse_duration,
        "Set KUNGFU_STALL_WARNING for all workers. 0 leaves it alone.")
    call_timeout: float | None = flag(
        None, "stall-check-shutdown-time-seconds", "SECONDS", parse_duration,
        "Set KUNGFU_TIMEOUT for all workers. 0 leaves it alone.")
    ignored_switch: object = flag(
        None, "gloo mpi tcp disable-cache autotune hierarchical-allreduce hierarchical-allgather "
        "torus-allreduce mpi-threads-disable timeline-mark-cycles log-with-timestamp "
        "log-without-timestamp log-hide-timestamp", "", boolean,
        "Ignored: they choose among parts of Horovod, and change no result.")
    ignored_value: object = flag(
        None, "fusion-threshold-mb cycle-time-ms cache-capacity gloo-timeout-seconds "
        "num-nccl-streams thread-affinity autotune-log-file autotune-warmup-samples "
        "autotune-steps-per-sample autotune-bayes-opt-max-samples autotune-gaussian-process-noise",
        "VALUE", str, "Ignored likewise.")

    def __post_init__(self) -> None:
        if self.verbose:
            self.log_level = "DEBUG"
        if self.start_time is None:
            self.start_time = int(time.time())
        self.hosts = self.hostfile or self.hosts
        if not self.stall_check:
            self.stall_warning = _NEVER
        if self.encrypt is not None:
            self.exports = [*self.exports, ("KUNGFU_ENCRYPT", str(self.encrypt).lower())]

    @property
    def longest_silence(self) -> float:
        """How long an outage within the link timeout may keep a launcher from the store."""
        return self.link_timeout + RECONNECT_SECONDS

    def grace_period(self, *, is_preempted: bool = False) -> float:
        """From SIGTERM to SIGKILL. Slurm and Kubernetes themselves allow 30 s."""
        return self.grace if self.grace is not None else 30.0 if is_preempted else 3.0

    @property
    def is_elastic(self) -> bool:
        return bool(self.watch or self.min_size or self.max_size or self.discovery_script)

    @property
    def started_on_each_host(self) -> bool:
        return not self.always_ssh and bool(self.own_host or self.interface)
# fmt: on


def _sections() -> dict[str, list[Flag]]:
    sections, heading = defaultdict(list), ""
    for option in fields(LaunchOptions):
        if option.metadata:
            names, *parts = option.metadata["parts"]
            heading = _HEADINGS.get(option.name, heading)
            sections[heading].append(Flag(names, option.name, *parts))
    return dict(sections)


SECTIONS = _sections()
ELASTIC_ONLY = [*SECTIONS["Elastic jobs"], *SECTIONS["Elastic jobs that follow a config"]]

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
