"""Which workers the job keeps, and where new ones go."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from kungfu.cluster.membership._record import HostEntry, JobRecord, WorkerEntry, WorkerStatus


def wanted_workers(record: JobRecord) -> list[WorkerEntry]:
    """Members before joiners and low ranks before high, as far as they fit what was asked for."""
    sites = {(site.agent, site.name): site for site in record.sites if not site.is_draining}
    places = None if record.places is None else set(record.places)
    used: Counter[tuple[str, str]] = Counter()
    kept: list[WorkerEntry] = []
    for worker in (*record.ranked, *record.joiners):
        key = worker.agent, worker.host
        if len(kept) == record.size or key not in sites or used[key] >= sites[key].slots:
            continue
        if places is None or (worker.host, worker.port) in places:
            used[key] += 1
            kept.append(worker)
    return kept


def new_workers(record: JobRecord, kept: list[WorkerEntry], now: float) -> Iterator[WorkerEntry]:
    """Those that are missing, as far as hosts have room. None is in the record yet."""
    sites = [
        site
        for site in record.sites
        if not site.is_draining
        if site.name not in record.health or record.health[site.name].cool_until <= now
    ]
    is_first = not record.members
    if is_first:
        order = {name: place for place, name in enumerate(record.policy.host_order)}
        sites.sort(key=lambda site: order.get(site.name, len(order)))
    slots: dict[tuple[str, str], set[int]] = {(site.agent, site.name): set() for site in sites}
    for worker in kept:
        slots.get((worker.agent, worker.host), set()).add(worker.slot)
    taken = {(worker.host, worker.port) for worker in kept}
    busy = {(worker.agent, worker.host, worker.slot) for worker in record.workers.values()}

    def load(site: HostEntry) -> int:
        return len(slots[site.agent, site.name])

    missing: list[tuple[str | None, int | None]] = [(None, None)] * (record.size - len(kept))
    if record.places is not None:
        missing = [place for place in record.places if place not in taken]
    ids = count(record.next_id)
    for host, port in missing:
        roomy = [site for site in sites if load(site) < site.slots and host in (None, site.name)]
        if not roomy:
            continue
        # The first workers fill each host in turn, like those of a job of fixed size.
        site = roomy[0] if is_first else min(roomy, key=load)
        used = slots[site.agent, site.name]
        free = [slot for slot in range(site.slots) if slot not in used]
        slot = next((s for s in free if (site.agent, site.name, s) not in busy), free[0])
        if port is None:
            port = next(p for p in count(site.first_port + slot) if (site.name, p) not in taken)
        used.add(slot)
        taken.add((site.name, port))
        yield WorkerEntry(
            next(ids), site.agent, site.name, slot, port, WorkerStatus.QUEUED, record.request
        )
