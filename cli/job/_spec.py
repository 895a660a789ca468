"""What a command line means: the job's policy, this launcher's hosts, and its store.

If a job accepts other launchers, its id and secret must be known to them.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from kungfu.cli._errors import CommandLineError
from kungfu.cli.agent import interface_addresses
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.hosts import PlacedHost, leave_loopback, place
from kungfu.cli.store import StoreAccess, choose_job_id
from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import read_encrypt
from kungfu.cluster.hosts import Host
from kungfu.cluster.membership import MAX_ELASTIC_WORKERS, JobPolicy
from kungfu.cluster.stores import StoreServer
from kungfu.transport import join_address
from kungfu.transport.addresses import is_local, is_loopback, loopback, source_address, try_resolve
from kungfu.transport.secret import PUBLIC_SECRET, default_secret, read_secret, read_secret_file

DEFAULT_PORT = 38080
_KUNGFU_PORTS = range(10000, 11001)
# Where nothing else bounds one machine's workers, a mistyped resize must not bring it down.
_SLOTS_OF_ONE_MACHINE = 64


@dataclass
class JobSpec:
    """The job as this launcher was asked to run it."""

    policy: JobPolicy
    accepts_launchers: bool
    ports: range | None
    """Those that workers bind, if not any free ones."""
    job_id: str
    secret: bytes = field(repr=False)
    hosts: list[PlacedHost] = field(default_factory=list)
    """The listed hosts, with the slots that the job may use. Some may be other launchers'."""
    url: str = field(default="", repr=False)
    serve_at: tuple[str, int] | None = None
    server: StoreServer | None = None
    """Set once this launcher serves the store."""
    port: int = DEFAULT_PORT
    """The launchers' port, as workers and configs are told."""
    may_create: bool = True
    """Whether it creates the job if none runs. Otherwise it waits for one."""
    encrypt: bool = False

    @property
    def access(self) -> StoreAccess:
        return StoreAccess(self.url, self.job_id, self.secret)

    @property
    def own_hosts(self) -> list[PlacedHost]:
        return [placed for placed in self.hosts if placed.is_ours]


def make_spec(options: LaunchOptions) -> JobSpec | None:
    """Blocks, since it looks up names. None: a fixed job has no rank for this launcher."""
    spec = _elastic_spec(options) if options.is_elastic else _fixed_spec(options)
    if spec is not None:
        _choose_store(options, spec)
        spec.encrypt = _choose_encryption(options, spec.secret)
    return spec


def _fixed_spec(options: LaunchOptions) -> JobSpec | None:
    hosts = place(options)
    if not any(placed.is_ours for placed in hosts):
        return None
    leave_loopback(hosts, options)
    is_alone = all(placed.is_ours for placed in hosts)
    policy = JobPolicy(
        min_size=options.size,
        max_size=options.size,
        is_fixed=True,
        restarts=options.max_restarts,
        host_order=tuple(placed.host.name for placed in hosts),
        heartbeat_timeout=options.longest_silence,
    )
    job_id = choose_job_id(options.job_id, options.rendezvous, is_private=is_alone)
    secret = _choose_secret(options, is_private=is_alone)
    return JobSpec(policy, not is_alone, options.port_range, job_id, secret, hosts)


def _elastic_spec(options: LaunchOptions) -> JobSpec:
    _refuse_contradictions(options)
    is_shared = _has_shared_store(options)
    can_be_found = options.job_id if is_shared else options.rendezvous
    accepts_launchers = options.started_on_each_host or bool(can_be_found)
    seeks_a_job = accepts_launchers or (is_shared and options.init_version < 0)
    # A config server and those who write to it need to know the secret.
    has_config_server = options.config_port or (options.config_url or "").lower().startswith("http")
    spec = JobSpec(
        _elastic_policy(options),
        accepts_launchers,
        options.port_range or (_KUNGFU_PORTS if options.watch else None),
        choose_job_id(options.job_id, options.rendezvous, is_private=not seeks_a_job),
        _choose_secret(options, is_private=not (accepts_launchers or has_config_server)),
    )
    if not options.discovery_script:
        spec.hosts = locate(options.hosts or [_this_machine(options, spec)], options, spec)
        slots = sum(placed.host.slots for placed in spec.hosts)
        size = max(options.size, spec.policy.min_size)
        if not accepts_launchers and options.init_version >= 0 and size > slots:
            flag = "-np" if size == options.size else "-min-np"
            raise CommandLineError(
                f"{flag} {size} needs {size - slots} more than the hosts' {slots} slot(s). "
                "Lower it, or add slots" + " and widen -port-range" * bool(options.port_range)
            )
    if options.started_on_each_host:
        order = tuple(placed.host.name for placed in spec.hosts)
        spec.policy = spec.policy._replace(host_order=order)
    return spec


def locate(hosts: Sequence[Host], options: LaunchOptions, spec: JobSpec) -> list[PlacedHost]:
    """Finds out how each host is reached. Blocks."""
    if not hosts:
        return []
    size = sum(host.slots for host in hosts)
    placed_hosts = place(replace(options, size=size, hosts=hosts, hostfile=(), port_range=None))
    most = min(len(spec.ports or range(MAX_ELASTIC_WORKERS)), MAX_ELASTIC_WORKERS)
    for placed in placed_hosts:
        placed.host = replace(placed.host, slots=min(placed.host.slots, most))
    # Launchers that join will come from where the store is, not from this machine's loopback.
    beyond = [a for a in _store_addresses(options) if spec.accepts_launchers and not is_local(a)]
    store = [PlacedHost(Host(address), range(0), [address], is_ours=False) for address in beyond]
    leave_loopback([*placed_hosts, *store], options)
    return placed_hosts


def _choose_secret(options: LaunchOptions, *, is_private: bool) -> bytes:
    """A job is private if no other command needs its secret, which may then be a fresh one."""
    try:
        if options.secret_file:
            return read_secret_file(options.secret_file, "-secret-file")
        if not is_private:
            return default_secret()
        return (options.is_elastic and read_secret(os.environ)) or os.urandom(32).hex().encode()
    except ConfigurationError as error:
        raise CommandLineError(str(error)) from error


def _choose_encryption(options: LaunchOptions, secret: bytes) -> bool:
    """Reads the variable as the workers will, and refuses now what their routers would."""
    environ = os.environ | dict(options.exports)
    try:
        encrypt = read_encrypt(environ)
    except ConfigurationError as error:
        raise CommandLineError(str(error)) from error
    if encrypt and secret == PUBLIC_SECRET and not environ.get("KUNGFU_TLS_CERT", "").strip():
        raise CommandLineError(
            "-encrypt and KUNGFU_ENCRYPT take their keys from the job's secret, and everybody "
            "knows the secret `insecure`. Choose another, as from `openssl rand -hex 32`"
        )
    return encrypt


def _refuse_contradictions(options: LaunchOptions) -> None:
    if options.discovery_script and options.hosts:
        raise CommandLineError("-host-discovery-script names the hosts. Leave out -H and -hostfile")
    if options.discovery_script and options.started_on_each_host:
        raise CommandLineError(
            "-host-discovery-script starts its hosts over ssh. Leave out -self and -nic"
        )
    if options.slots_per_host and options.hosts:
        raise CommandLineError("-slots-per-host does not go with -H or -hostfile. Write HOST:SLOTS")


def _elastic_policy(options: LaunchOptions) -> JobPolicy:
    size, is_discovered = options.size, bool(options.discovery_script)
    low = options.min_size or (size if is_discovered else 1)
    high = options.max_size or MAX_ELASTIC_WORKERS
    if size > MAX_ELASTIC_WORKERS:
        raise CommandLineError(
            f"an elastic job has at most {MAX_ELASTIC_WORKERS} workers. Lower -np {size}, "
            "or start a job of fixed size"
        )
    if low > high or (options.init_version >= 0 and size > high):
        raise CommandLineError(
            f"-min-np and -np must not exceed -max-np, but they are {low}, {size} and {high}"
        )
    timeout = options.start_timeout if options.elastic_timeout is None else options.elastic_timeout
    return JobPolicy(
        min_size=low,
        max_size=high,
        replace=is_discovered if options.replace is None else options.replace,
        reload=options.elastic_mode == "reload",
        restarts=options.max_restarts,
        join_timeout=timeout or float("inf"),
        heartbeat_timeout=options.heartbeat_timeout or options.longest_silence,
        cooldown=options.cooldown[0],
        longest_cooldown=options.cooldown[1],
    )


def _this_machine(options: LaunchOptions, spec: JobSpec) -> Host:
    slots = options.slots_per_host or options.size
    if not spec.accepts_launchers and not options.slots_per_host:
        if options.affinity and not options.max_size:
            raise CommandLineError("-affinity divides the CPUs among all slots. Give -max-np")
        slots = options.max_size or max(slots, spec.policy.min_size, _SLOTS_OF_ONE_MACHINE)
    names = [source_address(a) for a in _store_addresses(options) if not is_loopback(a)]
    if options.started_on_each_host:
        own = interface_addresses().get(options.interface or "", [])
        names = [options.own_host, *(a for a in own if try_resolve(a, options.family))]
    return Host(next(filter(None, names), loopback(options.family)), slots)


def _store_addresses(options: LaunchOptions) -> list[str]:
    url = urlsplit(options.rendezvous or "")
    has_host = url.hostname and url.scheme not in ("file", "unix")
    return try_resolve(url.hostname or "", options.family) if has_host else []


def _has_shared_store(options: LaunchOptions) -> bool:
    """Whether -rendezvous names a store that no launcher serves."""
    return not (options.rendezvous or "tcp://").lower().startswith("tcp://")


def _choose_store(options: LaunchOptions, spec: JobSpec) -> None:
    """Sets where the store is, whether this launcher serves it, and whether it creates the job."""
    is_first = not spec.hosts or spec.hosts[0].is_ours
    spec.url, spec.may_create = options.rendezvous or "", is_first and options.init_version >= 0
    spec.port = options.port or DEFAULT_PORT
    if _has_shared_store(options):
        return
    if options.rendezvous:
        port = urlsplit(options.rendezvous).port or DEFAULT_PORT
        addresses = _addresses_to_serve(options, spec)
    elif spec.accepts_launchers:
        spec.url = f"tcp://{join_address(spec.hosts[0].host.name, spec.port)}"
        addresses, port = spec.hosts[0].addresses if is_first else [], spec.port
    else:
        addresses, port = [loopback(options.family)], options.port or 0
    address = next(filter(is_local, addresses), None)
    spec.serve_at = (address, port) if address else None
    if not spec.policy.is_fixed:
        spec.may_create = address is not None


def _addresses_to_serve(options: LaunchOptions, spec: JobSpec) -> list[str]:
    """Where to serve a tcp:// store: on the host that it names, or else in the first launcher."""
    name, named = urlsplit(spec.url).hostname, _store_addresses(options)
    local = [placed for placed in spec.own_hosts if not placed.is_remote]
    # Debian resolves a machine's own name to loopback, which is not what the others dial.
    if named and all(map(is_loopback, named)) and name not in (*named, "localhost"):
        named = [a for placed in local for a in placed.addresses if not is_loopback(a)] or named
    for placed in spec.hosts:
        if name == placed.host.name or set(named) & set(placed.addresses):
            if not placed.is_ours:
                return []
            if placed in local and (options.started_on_each_host or spec.may_create):
                return placed.addresses
    return named if spec.may_create else []
