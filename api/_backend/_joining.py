"""Makes the session of one process group. It shares only the arena with other sessions."""

import dataclasses
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from kungfu._backend._store_exchange import StoreExchange
from kungfu._core import Session, own_arena
from kungfu.cluster.environment import OUR_LAUNCHER, Job, Settings, discover_job
from kungfu.cluster.hosts import this_process
from kungfu.cluster.rendezvous import Rendezvous, report_loss
from kungfu.cluster.stores import BEST_EFFORT_TIMEOUT, best_effort, open_store
from kungfu.native import KungFuError
from kungfu.transport import join_address
from kungfu.transport.addresses import is_loopback
from kungfu.transport.secret import read_secret
from kungfu.transport.timers import StallTimer

_ADDRESS_VARIABLES = ("KUNGFU_SELF_SPEC", "KUNGFU_HOST", "KUNGFU_NIC", "KUNGFU_IP_FAMILY")


def join(options: Any) -> Session:
    """Connects the group that PyTorch's `options` describe."""
    rank, size = options.group_rank, options.group_size
    if not 0 <= rank < size:
        raise ValueError(f"rank is {rank}, but world_size is {size}: ranks run from 0 to size - 1")
    settings = Settings.from_environ(os.environ)
    if options.timeout != dist.default_pg_timeout:
        seconds = options.timeout.total_seconds()
        settings = dataclasses.replace(settings, timeout=seconds, join_timeout=seconds)
    timer = StallTimer(settings.join_timeout, settings.stall_warning)
    exchange = StoreExchange(options.store, rank, size, timer)
    token = secrets.token_hex(32)
    networks, tokens = zip(*exchange.share("hosts", [this_process().network, token]), strict=True)
    one_host = size == 1 or (all(networks) and len(set(networks)) == 1)
    # Without a secret of the job's, the group admits those who can read the store.
    secret = read_secret(os.environ) or tokens[0].encode()
    host = _choose_host(options.store, one_host)
    job = Job(rank, size, host, 0, f"torch-{tokens[0][:8]}", secret, None)
    session = Session(0, job, settings, _TorchRendezvous(job, settings, exchange, options))
    session.join(own_arena(), is_whole_job=not dist.is_initialized())
    return session


def store_under(store: Any, kind: type) -> Any:
    """The store beneath any prefixes, or None if it is of another kind."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, kind) else None


def _choose_host(store: Any, one_host: bool) -> str:
    """The address to listen on, chosen as for ranks that were started by hand."""
    environ = {name: os.environ.get(name, "") for name in _ADDRESS_VARIABLES}
    gloo_interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    environ["KUNGFU_NIC"] = environ["KUNGFU_NIC"] or gloo_interface
    store = store_under(store, dist.TCPStore)
    is_remote = store is not None and not is_loopback(store.host)
    url = f"tcp://{join_address(store.host, store.port)}" if is_remote else "file:///"
    place = {"KUNGFU_RANK": "0", "KUNGFU_SIZE": "1" if one_host else "2", "KUNGFU_RENDEZVOUS": url}
    return discover_job(environ | place | {"KUNGFU_JOB_ID": "torch"}).host


class _TorchRendezvous(Rendezvous):
    """Swaps addresses through PyTorch's store.

    The usual rendezvous would not do: ranks swap hosts before they have a secret or an address.
    """

    def __init__(self, job: Job, settings: Settings, exchange: StoreExchange, options: Any) -> None:
        super().__init__(job, settings)
        self._pending = [exchange]
        self._in_world = options.global_ranks_in_group or range(job.size)
        self._world_size = dist.get_world_size() if dist.is_initialized() else job.size

    def exchange(self, address: str) -> list[str]:
        # Popped, so that the store can close when PyTorch lets go of it.
        return self._pending.pop().share("addresses", address)

    def report_lost(self, ranks: Iterable[int]) -> None:
        """Lets kungfu-run blame the rank that was lost, if it numbers ranks as PyTorch does."""
        with suppress(KungFuError):
            job, lost = discover_job(os.environ), [self._in_world[rank] for rank in ranks]
            place = OUR_LAUNCHER, self._in_world[self._job.rank], self._world_size
            if (job.launcher, job.rank, job.size) == place:
                best_effort(lambda: _tell_launcher(job, lost))


def _tell_launcher(job: Job, lost: list[int]) -> None:
    assert job.rendezvous is not None
    identity: dict[str, Any] = {"job_id": job.job_id, "secret": job.secret}
    with open_store(job.rendezvous, **identity, timeout=BEST_EFFORT_TIMEOUT) as store:
        report_loss(store, job.rank, job.size, lost)
