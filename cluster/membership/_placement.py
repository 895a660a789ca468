"""Which workers the job keeps, and where new ones go."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from kungfu.cluster.membership._record import HostEntry, JobRecord, WorkerEntry, WorkerStatus


def wanted_workers(record: JobRecord) -> list[WorkerEntry]:
    """Members before joiners and low ranks before high, as far as they fit what was asked for."""
    hosts = {(host.launcher, host.name): host for host in record.hosts if not host.is_draining}
    endpoints = None if record.endpoints is None else set(record.endpoints)
    used: Counter[tuple[str, str]] = Counter()
    kept: list[WorkerEntry] = []
    for worker in (*record.live_members, *record.joiners):
        key = worker.launcher, worker.host
        if len(kept) == record.size or key not in hosts or used[key] >= hosts[key].slots:
            continue
        if endpoints is None or (worker.host, worker.port) in endpoints:
            used[key] += 1
            kept.append(worker)
    return kept


def new_workers(record: JobRecord, kept: list[WorkerEntry], now: float) -> Iterator[WorkerEntry]:
    """Those that are missing, as far as hosts have room. None is in the record yet."""
    hosts = [
        host
        for host in record.hosts
        if not host.is_draining
        if host.name not in record.health or record.health[host.name].cool_until <= now
    ]
    is_first = not record.members
    if is_first:
        order = {name: place for place, name in enumerate(record.policy.host_order)}
        hosts.sort(key=lambda host: order.get(host.name, len(order)))
    slots: dict[tuple[str, str], set[int]] = {(host.launcher, host.name): set() for host in hosts}
    for worker in kept:
        slots.get((worker.launcher, worker.host), set()).add(worker.slot)
    taken = {(worker.host, worker.port) for worker in kept}
    busy = {(worker.launcher, worker.host, worker.slot) for worker in record.workers.values()}

    def load(host: HostEntry) -> int:
        return len(slots[host.launcher, host.name])

    missing: list[tuple[str | None, int | None]] = [(None, None)] * (record.size - len(kept))
    if record.endpoints is not None:
        missing = [place for place in record.endpoints if place not in taken]
    ids = count(record.next_id)
    for name, port in missing:
        roomy = [host for host in hosts if load(host) < host.slots and name in (None, host.name)]
        if not roomy:
            continue
        # The first workers fill each host in turn, like those of a job of fixed size.
        host = roomy[0] if is_first else min(roomy, key=load)
        used = slots[host.launcher, host.name]
        free = [slot for slot in range(host.slots) if slot not in used]
        slot = next((s for s in free if (host.launcher, host.name, s) not in busy), free[0])
        if port is None:
            port = next(p for p in count(host.first_port + slot) if (host.name, p) not in taken)
        used.add(slot)
        taken.add((host.name, port))
        yield WorkerEntry(
            next(ids), host.launcher, host.name, slot, port, WorkerStatus.QUEUED, record.request
        )
