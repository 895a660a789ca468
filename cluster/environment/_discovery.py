"""Works out a process's place in its job from the environment, whoever launched it."""

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment._default_store import HOW_TO_MEET, default_store
from kungfu.cluster.environment._job import UNNAMED_JOB, Job
from kungfu.cluster.environment._launchers import (
    BY_HAND,
    KUNGFU_RUN,
    LauncherProfile,
    innermost_launcher,
    is_present,
    known_launchers,
)
from kungfu.cluster.environment._other_launchers import other_launchers, with_json_places
from kungfu.cluster.environment._settings import read_family
from kungfu.cluster.environment._variables import Environ, read_integer, read_text
from kungfu.cluster.network._interfaces import address_towards, interface_addresses, outward_address
from kungfu.cluster.stores._url import StoreUrl, parse_store_url
from kungfu.transport import split_address
from kungfu.transport.addresses import (
    family_of,
    is_local,
    is_loopback,
    loopback,
    resolve,
    try_resolve,
)
from kungfu.transport.secret import read_secret

# All addresses go in one value of the store, which holds this many of the longest kind.
MAX_JOB_SIZE = 8192


def discover_job(environ: Environ) -> Job:
    """The job that `environ` describes. With no launcher's variables, that is rank 0 of 1."""
    family = read_family(environ)
    environ = with_json_places(environ)
    present = known_launchers(environ)
    if KUNGFU_RUN not in present and BY_HAND not in present:
        present += other_launchers(environ, present)
    launcher = innermost_launcher(environ, present)
    if launcher is None:
        if (read_integer(environ, "KUNGFU_SIZE") or 1) > 1:
            raise ConfigurationError("KUNGFU_SIZE is set, so KUNGFU_RANK must be set too.")
        job_id = read_text(environ, "KUNGFU_JOB_ID") or UNNAMED_JOB
        host = loopback(family)
        return Job(0, 1, host, 0, job_id, read_secret(environ), None, 0, 0, 1, launcher="none")
    if launcher is not KUNGFU_RUN and is_present(KUNGFU_RUN, environ):
        # These describe the outer job, of which our launcher is a single rank.
        outer = ("JOB_ID", "RENDEZVOUS", "SELF_SPEC", "INIT_CLUSTER_VERSION")
        environ = {**environ, **{f"KUNGFU_{name}": "" for name in outer}}

    rank, size, local_rank, local_size = _read_place(environ, launcher)
    one_host = size in (1, local_size)
    rendezvous = read_text(environ, "KUNGFU_RENDEZVOUS")
    if rendezvous is None and size > 1:
        rendezvous = default_store(launcher, environ, one_host, family)
    try:
        url = parse_store_url(rendezvous) if rendezvous else None
    except ConfigurationError as error:
        raise ConfigurationError(f"KUNGFU_RENDEZVOUS: {error}") from None
    host, port = _read_self_spec(environ) or (_choose_host(environ, url, one_host, family), 0)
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
            f"rank: {HOW_TO_MEET}."
        )
    if not 1 <= size <= MAX_JOB_SIZE:
        raise ConfigurationError(f"{launcher.size} is {size}, but must be 1 to {MAX_JOB_SIZE}.")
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


def _read_self_spec(environ: Environ) -> tuple[str, int] | None:
    text = read_text(environ, "KUNGFU_SELF_SPEC")
    if text is None:
        return None
    try:
        return split_address(text)
    except ValueError:
        raise ConfigurationError(
            f"KUNGFU_SELF_SPEC is {text!r}, but must look like 10.0.0.1:10000 or [fd00::1]:10000."
        ) from None


def _choose_host(environ: Environ, url: StoreUrl | None, one_host: bool, family: int) -> str:
    if host := read_text(environ, "KUNGFU_HOST"):
        return _check_own_host(host.strip("[]"), family)
    if interface := read_text(environ, "KUNGFU_NIC"):
        addresses = interface_addresses(family)
        if interface not in addresses:
            raise ConfigurationError(
                f"KUNGFU_NIC is {interface!r}, but the interfaces that are up and have an "
                f"address are {', '.join(addresses) or 'none'}."
            )
        return addresses[interface]
    if url is None or one_host or url.scheme == "unix":
        return loopback(family)
    if is_loopback(url.host):
        return loopback(family or family_of(url.host))
    # In Kubernetes, the name appears only once its pod is up. Joining retries, and reports.
    found = try_resolve(url.host, family) if url.host else []
    # A name that means loopback here is this machine's own, and says nothing of its address.
    remote = [address for address in found if not is_loopback(address)]
    return address_towards(remote) or outward_address(family)


def _check_own_host(host: str, family: int) -> str:
    try:
        addresses = resolve(host, family)
    except OSError as error:
        raise ConfigurationError(f"KUNGFU_HOST is {host!r}: {error.strerror}.") from error
    for address in addresses:
        if is_local(address):
            return address
    raise ConfigurationError(
        f"KUNGFU_HOST is {host!r}, which is not an address of this machine. To give all hosts "
        "the same setting, name the interface in KUNGFU_NIC."
    )
