"""The decision for a job of fixed size, and the size of its record."""

import os

import pytest

from kungfu.cluster.membership import (
    RECORD_KEY,
    Exited,
    HostOffer,
    JobPolicy,
    JobRecord,
    Offer,
    RecordStore,
    RefusedError,
    Restart,
    Withdraw,
    decide,
)
from kungfu.cluster.stores import open_store


def offer(name, restarts=0):
    return Offer(name.upper(), [HostOffer(name, 2, restarts=restarts)])


def after(*steps):
    record = JobRecord("token", JobPolicy(4, 4, is_fixed=True, host_order=("a", "b")), 4)
    for event in steps:
        record = decide(record, [event], 0.0)
        assert JobRecord.decode(record.encode()) == record
    return record


def test_ranks_start_once_every_host_is_there_and_fill_them_in_order():
    waiting = after(offer("a"), Withdraw("A"), offer("b"))
    assert (waiting.missing_hosts, waiting.all_workers(), waiting.outcome) == (["a"], [], None)
    ranks = after(offer("b"), offer("a")).all_workers()
    assert [(w.id, w.host, w.slot) for w in ranks] == list(
        zip(range(4), "aabb", [0, 1, 0, 1], strict=True)
    )
    with pytest.raises(RefusedError, match="already runs a's part"):
        after(offer("a"), Offer("twin", [HostOffer("a", 2)]))


def test_it_succeeds_with_its_last_rank_and_fails_with_any_launcher():
    started, exits = [offer("a"), offer("b")], [Exited(rank, 0) for rank in range(4)]
    assert after(*started, *exits[:3]).outcome is None
    assert after(*started, *exits, Withdraw("B")).outcome.status == 0
    lost = after(*started, *exits[2:], Withdraw("B", reason="gone"))
    assert lost.outcome == (1, "lost the launcher on b: gone")


def test_a_restart_waits_for_every_host_and_forgets_the_last_start():
    failed = [offer("a"), offer("b"), Exited(2, -9), Exited(0, 1)]
    assert after(*failed).first_failed == 2
    restart = Restart(0, "again", 3)
    restarting = [*failed, restart, offer("a", 1), Exited(3, 1), offer("b")]
    assert after(*restarting).missing_hosts == ["b"]
    again = after(*restarting, offer("b", 1), restart)
    assert again.is_running and (again.restarts, again.progress, again.exits) == (1, 3, {})


def test_the_record_of_8192_hosts_fits_in_a_store(tmp_path):
    addresses = [f"10.0.{n // 256}.{n % 256}" for n in range(8192)]
    names = tuple(f"ip-{each.replace('.', '-')}.eu-west-1.compute.internal" for each in addresses)
    record = JobRecord("token", JobPolicy(8192, 8192, is_fixed=True, host_order=names), 8192)
    hosts = [
        HostOffer(name, 1, 10000, each, 40000) for name, each in zip(names, addresses, strict=True)
    ]
    record = decide(record, [Offer("one", hosts)], 0.0)
    record = decide(record, [Exited(rank, -9) for rank in range(8192)], 0.0)
    for host in record.hosts:
        host.launcher = os.urandom(6).hex()
    with open_store(f"file://{tmp_path}", job_id="large", timeout=5) as store:
        RecordStore(store).overwrite(record)
        assert RecordStore(store).read() == record


def test_a_finished_job_of_another_version_is_replaced(tmp_path):
    with open_store(f"file://{tmp_path}", job_id="again", timeout=5) as store:
        store.set(RECORD_KEY, b'[2, {"outcome": [0, "every worker has finished"]}]')
        assert RecordStore(store).open(JobPolicy(), 1, offer("a")).members == [0]
