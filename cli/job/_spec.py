"""What an elastic command line means: the job's policy, this launcher's hosts, and its store.

A job is *open* when other launchers can join it. Its id and secret must then be known to them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from kungfu.cli._errors import UsageError
from kungfu.cli._launch import DEFAULT_PORT
from kungfu.cli.agent._host import interface_addresses
from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._placement import Site, leave_loopback, place
from kungfu.cli.store._identity import choose_job_id, choose_secret
from kungfu.cluster.hosts import Host
from kungfu.cluster.membership import MAX_ELASTIC_WORKERS, JobPolicy
from kungfu.transport import join_address
from kungfu.transport.addresses import is_local, is_loopback, loopback, source_address, try_resolve

_KUNGFU_PORTS = range(10000, 11001)
# Where nothing else bounds one machine's workers, a mistyped resize must not bring it down.
_SLOTS_OF_ONE_MACHINE = 64


@dataclass
class Plan:
    policy: JobPolicy
    is_open: bool
    job_id: str
    secret: bytes = field(repr=False)
    loopback: str
    ports: range | None
    """Those that workers bind, if not any free ones."""
    sites: list[Site] = field(default_factory=list)
    """The listed hosts, with all their slots. Some may be other launchers'."""
    url: str = field(default="", repr=False)
    serve_at: tuple[str, int] | None = None
    may_found: bool = True
    """Whether it creates the job if none runs. Otherwise it waits for one."""


def make_plan(options: Options) -> Plan:
    """Blocks, since it looks up names."""
    _refuse_contradictions(options)
    is_tcp = (options.rendezvous or "").lower().startswith("tcp://")
    is_shared = bool(options.rendezvous) and not is_tcp
    is_open = options.started_on_each_host or is_tcp or (is_shared and bool(options.job_id))
    seeks_a_job = is_open or (is_shared and options.init_version < 0)
    # A config server and those who write to it need to know the secret.
    has_config_server = options.config_port or (options.config_url or "").lower().startswith("http")
    plan = Plan(
        _policy(options),
        is_open,
        choose_job_id(options.job_id, options.rendezvous, is_private=not seeks_a_job),
        choose_secret(options.secret_file, is_private=not (is_open or has_config_server)),
        loopback(options.family),
        options.port_range or (_KUNGFU_PORTS if options.watch else None),
    )
    if not options.discovery_script:
        hosts = options.hostfile or options.hosts or [_this_machine(options, plan)]
        plan.sites = survey(hosts, options, plan)
        slots = sum(site.host.slots for site in plan.sites)
        size = max(options.size, plan.policy.min_size)
        if not is_open and options.init_version >= 0 and size > slots:
            flag = "-np" if size == options.size else "-min-np"
            raise UsageError(
                f"{flag} {size} needs {size - slots} more than the hosts' {slots} slot(s). "
                "Lower it, or add slots" + " and widen -port-range" * bool(options.port_range)
            )
    if options.started_on_each_host:
        order = tuple(site.host.name for site in plan.sites)
        plan.policy = plan.policy._replace(host_order=order)
    _choose_store(options, plan, is_shared)
    return plan


def survey(hosts: Sequence[Host], options: Options, plan: Plan) -> list[Site]:
    """Finds out how each host is reached. Blocks."""
    if not hosts:
        return []
    size = sum(host.slots for host in hosts)
    sites = place(replace(options, size=size, hosts=hosts, hostfile=(), port_range=None))
    most = min(len(plan.ports or range(MAX_ELASTIC_WORKERS)), MAX_ELASTIC_WORKERS)
    for site in sites:
        site.host = replace(site.host, slots=min(site.host.slots, most))
    # Launchers that join will come from where the store is, not from this machine's loopback.
    beyond = [a for a in _store_addresses(options) if plan.is_open and not is_local(a)]
    store = [Site(Host(address), range(0), [address], ours=False) for address in beyond]
    leave_loopback([*sites, *store], options)
    return sites


def _refuse_contradictions(options: Options) -> None:
    if options.discovery_script and (options.hosts or options.hostfile):
        raise UsageError("-host-discovery-script names the hosts. Leave out -H and -hostfile")
    if options.discovery_script and options.started_on_each_host:
        raise UsageError(
            "-host-discovery-script starts its hosts over ssh. Leave out -self and -nic"
        )
    if options.slots_per_host and (options.hosts or options.hostfile):
        raise UsageError("-slots-per-host does not go with -H or -hostfile. Write HOST:SLOTS")


def _policy(options: Options) -> JobPolicy:
    size, is_discovered = options.size, bool(options.discovery_script)
    low = options.min_size or (size if is_discovered else 1)
    high = options.max_size or MAX_ELASTIC_WORKERS
    if not low <= high <= MAX_ELASTIC_WORKERS or (options.init_version >= 0 and size > high):
        raise UsageError(
            f"an elastic job needs -min-np and -np <= -max-np <= {MAX_ELASTIC_WORKERS}, "
            f"but they are {low}, {size} and {high}"
        )
    patience = options.start_timeout if options.elastic_timeout is None else options.elastic_timeout
    return JobPolicy(
        min_size=low,
        max_size=high,
        replace=is_discovered if options.replace is None else options.replace,
        reload=options.elastic_mode == "reload",
        restarts=options.max_restarts,
        join_timeout=patience or float("inf"),
        beat_timeout=options.heartbeat_timeout,
        cooldown=options.cooldown[0],
        longest_cooldown=options.cooldown[1],
    )


def _this_machine(options: Options, plan: Plan) -> Host:
    slots = options.slots_per_host or options.size
    if not plan.is_open and not options.slots_per_host:
        if options.affinity and not options.max_size:
            raise UsageError("-affinity divides the CPUs among all slots. Give -max-np")
        slots = options.max_size or max(slots, plan.policy.min_size, _SLOTS_OF_ONE_MACHINE)
    names = [source_address(a) for a in _store_addresses(options) if not is_loopback(a)]
    if options.started_on_each_host:
        own = interface_addresses().get(options.interface or "", [])
        names = [options.own_host, *(a for a in own if try_resolve(a, options.family))]
    return Host(next(filter(None, names), plan.loopback), slots)


def _store_addresses(options: Options) -> list[str]:
    url = urlsplit(options.rendezvous or "")
    has_host = url.hostname and url.scheme not in ("file", "unix")
    return try_resolve(url.hostname or "", options.family) if has_host else []


def _choose_store(options: Options, plan: Plan, is_shared: bool) -> None:
    is_first = not plan.sites or plan.sites[0].ours
    would_found = is_first and options.init_version >= 0
    own = [a for site in plan.sites if site.ours and not site.remote for a in site.addresses]
    if is_shared:
        plan.url, plan.may_found = options.rendezvous or "", would_found
        return
    if options.rendezvous:
        url, named = urlsplit(options.rendezvous), _store_addresses(options)
        plan.url, port = options.rendezvous, url.port or DEFAULT_PORT
        # Debian resolves a machine's own name to loopback, which is not what the others dial.
        if named and all(map(is_loopback, named)) and url.hostname not in (*named, "localhost"):
            named = [address for address in own if not is_loopback(address)] or named
        others = {a for site in plan.sites if not site.ours for a in site.addresses}
        is_named = options.started_on_each_host and bool(set(named) & set(own))
        addresses = own if is_named else named if would_found and others.isdisjoint(named) else []
    elif options.started_on_each_host:
        port = options.port or DEFAULT_PORT
        plan.url = f"tcp://{join_address(plan.sites[0].host.name, port)}"
        addresses = own if is_first else []
    else:
        addresses, port = [plan.loopback], options.port or 0
    address = next(filter(is_local, addresses), None)
    plan.serve_at = (address, port) if address else None
    plan.may_found = address is not None
