"""What a command line asks for."""

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kungfu.cluster.hosts import Host

LOG_LEVELS = ("DEBUG", "INFO", "WARN", "ERROR")


@dataclass
class LaunchOptions:
    """A field for each flag, with its default."""

    arguments: Sequence[str]
    argv: Sequence[str] = ()

    size: int = 1
    hosts: Sequence[Host] = ()
    hostfile: Sequence[Host] = ()
    own_host: str | None = None
    interface: str | None = None
    network_interfaces: Sequence[str] = ()
    family: socket.AddressFamily = socket.AF_UNSPEC

    port: int | None = None
    port_range: range | None = None
    rendezvous: str | None = None
    job_id: str | None = None
    secret_file: str | None = None
    start_timeout: float = 300.0
    link_timeout: float = 30.0

    always_ssh: bool = False
    remote_shell: Sequence[str] = ("ssh",)
    user: str | None = None
    ssh_port: int | None = None
    identity_file: str | None = None

    directory: str | None = None
    exports: Sequence[tuple[str, str]] = ()
    strategy: str | None = None
    tuning: str | None = None
    allow_nvlink: bool = False
    affinity: bool = False
    timeout: float = 0.0
    stall_warning: float | None = None
    call_timeout: float | None = None
    delay: float = 0.0
    start_time: int = field(default_factory=lambda: int(time.time()))

    auto_recover: float = 0.0
    reset_limit: int | None = None

    min_size: int | None = None
    max_size: int | None = None
    discovery_script: str | None = None
    discovery_interval: float = 1.0
    slots_per_host: int | None = None
    replace: bool | None = None
    max_restarts: int = 0
    elastic_mode: str = ""
    elastic_timeout: float | None = None
    leave_timeout: float = 60.0
    heartbeat_timeout: float = 10.0
    cooldown: tuple[float, float] = (10.0, 300.0)

    watch: bool = False
    keep: bool = False
    init_version: int = 0
    config_url: str | None = None
    config_port: int = 0
    debug_port: int = 0

    echo: bool = True
    quiet: bool = False
    log_level: str = "INFO"
    log_directory: str | None = None
    log_file: str | None = None
    timeline: str | None = None
    verbose: bool = False
    ignored: object = None

    def __post_init__(self) -> None:
        if self.verbose:
            self.log_level = "DEBUG"
        self.hosts = self.hostfile or self.hosts

    @property
    def is_elastic(self) -> bool:
        return bool(self.watch or self.min_size or self.max_size or self.discovery_script)

    @property
    def started_on_each_host(self) -> bool:
        return not self.always_ssh and bool(self.own_host or self.interface)
