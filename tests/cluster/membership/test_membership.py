"""The decision on its own, and the record in real stores."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kungfu.cluster import StoreError
from kungfu.cluster.membership import (
    Assign,
    Checkpointed,
    CheckpointEntry,
    Committed,
    Drain,
    ErrorReport,
    Exited,
    HostOffer,
    JobPolicy,
    JobRecord,
    Offer,
    PhaseChanged,
    Raised,
    Ready,
    RecordStore,
    RecordWatcher,
    RefusedError,
    Resize,
    Saved,
    Stop,
    Synced,
    VersionFailed,
    Withdraw,
    WorkerStatus,
    decide,
)


def offer(name, slots=4, **options):
    return Offer(name.upper(), [HostOffer(name, slots)], **options)


class Job:
    def __init__(self, size, hosts="ab", slots=4, **policy):
        self.record, self.now = JobRecord("token", JobPolicy(**policy), size), 1000.0
        self.send(*(offer(name, slots) for name in hosts))
        self.send(PhaseChanged(0, 1))

    def send(self, *events, after=1):
        self.now += after
        before = self.record.encode()
        serial, after = self.record.serial, decide(self.record, events, self.now)
        assert self.record.encode() == before
        self.record = after
        assert JobRecord.decode(self.record.encode()) == self.record
        return "\n".join(line.text for line in after.log_since(serial))

    def ids(self, status):
        return [worker.id for worker in self.record.workers.values() if worker.status is status]

    def settle(self):
        """Plays workers that do everything right."""
        for _ in range(6):
            self.send(*(Exited(w, 0) for w in self.ids(WorkerStatus.DETACHED)), after=0)
            self.send(*(Exited(w, 137) for w in self.ids(WorkerStatus.DISMISSED)), after=0)
            self.send(*map(Ready, self.ids(WorkerStatus.STARTING)), after=0)
            if self.record.has_planned_change:
                self.send(Committed(self.record.version), after=0)
            self.send(*map(Synced, self.record.members), after=0)

    @property
    def hosts(self):
        return "".join(worker.host for worker in self.record.live_members)


def test_first_workers_wait_for_all_hosts_and_fill_them_in_order():
    job = Job(3, hosts="b", slots=2, host_order=("a", "b"))
    assert not job.record.workers
    job.send(offer("a", 2, grow=True))
    assert (job.hosts, job.record.version, job.record.size) == ("aab", 0, 3)


def test_joiners_of_one_request_enter_together_after_the_survivors():
    job = Job(2)
    job.send(Resize(4), Ready(2))
    job.send(Ready(2))
    assert not job.record.has_planned_change
    job.send(Resize(5))
    job.send(Ready(3))
    assert job.record.has_planned_change and job.record.members == [0, 1]
    job.send(Committed(0))
    job.send(Committed(0))
    assert (job.record.version, job.record.members, job.hosts) == (1, [0, 1, 2, 3], "aabb")
    assert job.record.expected_place(job.record.workers[4]) == (4, 5)


def test_holders_of_shards_leave_only_once_they_have_handed_them_on():
    job = Job(4, slots=2, min_size=2)
    job.send(PhaseChanged(0, is_sharded=True), Drain("B"))
    job.send(Exited(0, 137), Exited(3, 137))
    job.send(Committed(1, may_leave=[]))
    assert job.record.members == [1, 2]
    job.send(Exited(1, 137))
    assert job.record.members == [2] and job.record.has_planned_change
    job.send(Committed(job.record.version, may_leave=[2]))
    assert not job.record.members


def test_a_loss_shrinks_the_job_and_only_the_first_report_counts():
    job = Job(3)
    assert "rank 0 (worker 0 on a) was lost" in job.send(VersionFailed(0, [0]))
    job.send(VersionFailed(0, [1, 2]), Exited(0, 137), offer("c"), after=1000)
    record = job.record
    assert (record.members, record.last_failed_version, record.joiners) == ([1, 2], 0, [])


@pytest.mark.parametrize(
    ("events", "members"),
    [
        ([Resize(2), Exited(0, 137)], [1, 2]),
        ([Resize(2), Exited(3, 137)], [0, 1]),
        ([Resize(2), Drain("A")], [2, 3]),
        ([Resize(3), Withdraw("B")], [0, 1]),
        ([Resize(3), Withdraw("A")], [2, 3]),
        ([Assign([("c", 1), ("c", 2)]), Exited(4, 1), Exited(5, 1)], [0, 1]),
        ([Assign([("a", 10000), ("a", 10001)]), Withdraw("A")], [2, 3]),
    ],
)
def test_a_loss_during_a_shrink_keeps_members_that_were_to_leave(events, members):
    job = Job(4, "abc", slots=2, min_size=2)
    for event in events:
        job.send(event)
    job.settle()
    assert (job.record.members, job.record.outcome) == (members, None)


def test_below_the_minimum_it_waits_says_so_and_gives_up_in_the_end():
    job = Job(2, min_size=2)
    assert "has 1 worker and needs 2" in job.send(Exited(1, 137))
    job.send(Resize(2))
    job.send(Ready(2))
    assert job.record.members == [0, 2]
    job.send(Exited(2, 137))
    job.send(after=301)
    assert job.record.outcome.status == 1 and job.ids(WorkerStatus.DISMISSED) == [0]


def test_a_host_that_keeps_failing_cools_down():
    job = Job(2, slots=1, replace=True)
    said = [job.send(Exited(worker, 1)) for worker in (1, 2, 3)]
    assert "b has failed 3 times" in said[2] and not job.record.joiners
    assert "starting worker 4 on b" in job.send(after=10)
    assert "for 20 s" in job.send(Exited(4, 1))


def test_the_last_holder_of_the_state_stays_until_it_has_handed_it_on():
    job = Job(2)
    job.send(Assign([("b", 10000), ("b", 7)]))
    assert not job.record.has_planned_change
    job.send(Ready(2), Ready(3))
    job.send(Committed(0))
    assert job.record.members == [0, 2, 3] and not job.record.has_planned_change
    job.settle()
    assert job.record.members == [2, 3]


def test_joiners_alone_do_not_carry_on_a_job():
    job = Job(1)
    job.send(Resize(2))
    job.send(Ready(1))
    job.send(Committed(0), Exited(0, 3))
    assert job.record.outcome.status == 3 and job.ids(WorkerStatus.DISMISSED) == [1]


def test_rank_0_always_holds_the_state():
    job = Job(1)
    job.send(Resize(3))
    job.send(Ready(1), Ready(2), Committed(0))
    job.send(Synced(2), Exited(0, 137))
    assert job.record.members == [2, 1]


def test_a_drained_host_leaves_at_a_commit_and_can_come_back():
    job = Job(4, slots=2)
    job.send(Drain("A"))
    assert job.record.members == [0, 1, 2, 3]
    job.settle()
    assert (job.hosts, job.record.last_failed_version, job.record.launchers) == ("bb", -1, ["B"])
    job.send(offer("a", 2, grow=True))
    job.settle()
    assert job.hosts == "bbaa"
    job.send(Drain("A"), Drain("B"))
    job.settle()
    assert job.record.outcome.status == 0


def test_a_slot_is_reused_only_once_its_worker_has_exited():
    job = Job(2, hosts="a", slots=2)
    job.send(Resize(1))
    job.send(Committed(0), Resize(2))
    assert job.ids(WorkerStatus.QUEUED) == [2]
    job.send(Exited(1, 0))
    assert job.ids(WorkerStatus.STARTING) == [2] and job.record.workers[2].slot == 1


@pytest.mark.parametrize("status", [0, 5])
def test_a_job_ends_with_its_members_whatever_joiners_do(status):
    job = Job(2)
    job.send(Exited(1, 137), Resize(3))
    job.send(Ready(2), Ready(3), PhaseChanged(1, 2))
    job.send(Exited(0, status))
    assert job.record.outcome.status == status and job.ids(WorkerStatus.DISMISSED) == [2, 3]


def test_reload_and_restart_begin_anew_once_the_old_workers_are_gone():
    job = Job(2, reload=True, replace=True, restarts=1)
    job.send(Resize(3))
    job.send(Committed(0, progress=7))
    assert job.ids(WorkerStatus.DETACHED) == [0, 1] and not job.record.members
    job.settle()
    assert (job.record.members, job.record.progress) == ([2, 3, 4], 7)
    assert "starting over" in job.send(Withdraw("A"))
    assert job.hosts == "bbb"
    job.send(Withdraw("B"))
    assert job.record.outcome.status == 1


def test_an_error_counts_once_its_worker_is_lost_and_the_second_ends_the_attempt():
    job, bug = Job(4, restarts=1), ErrorReport("KeyError at train.py:7", "KeyError: 3")
    job.send(Raised(0, bug), Raised(1, bug), Raised(1, None), Exited(1, 137))
    assert "raised KeyError: 3" in job.send(Exited(0, 1)) and job.record.members == [2, 3]
    assert "starting over" in job.send(Raised(2, bug), VersionFailed(job.record.version, [2]))
    job.settle()
    job.send(Raised(5, bug), Exited(5, 9))
    assert job.record.outcome.status == 9 and "train.py:7" in job.record.outcome.reason


@pytest.mark.parametrize(
    ("victims", "least", "goes_on"),
    [((2, 3), 2, True), ((2, 3), 3, False), ((2, 1), 1, False), ((0, 1), 1, False)],
)
def test_an_error_may_repeat_on_one_host_that_the_job_can_do_without(victims, least, goes_on):
    job = Job(4, slots=2, min_size=least)
    assert job.hosts == "aabb"
    for worker in victims:
        job.send(Raised(worker, ErrorReport("OSError at train.py:7", "OSError")), Exited(worker, 1))
    assert (job.record.outcome is None) == goes_on


@pytest.mark.parametrize(("last", "status"), [([Saved()], 0), ([], 1)])
def test_a_job_that_is_asked_to_stop_ends_well_only_with_a_checkpoint(last, status):
    job = Job(3)
    job.send(Checkpointed("0", CheckpointEntry(-1, "a", "/saved")), Stop())
    job.send(Exited(0, 137))
    job.send(Exited(1, 1))
    assert job.record.savers == [2]
    job.send(*last, Exited(2, 0))
    assert (job.record.outcome.status, job.record.savers) == (status, [])


@pytest.mark.parametrize("asked", [[], [Assign([("a", 10000), ("a", 10001), ("b", 10000)])]])
def test_a_restart_has_the_size_from_before_the_losses(asked):
    job = Job(3, slots=2, restarts=2)
    job.send(*asked)
    for worker in range(3):
        job.send(Exited(worker, 1))
    assert job.record.members == [3, 4, 5]
    job.send(Withdraw("A"), Exited(5, 1))
    job.send(offer("c"))
    assert (job.hosts, job.record.joiners) == ("bb", [])


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (Resize(1), "2 to 12"),
        (Resize(9), "have 8 slots"),
        (Assign([("a", 1), ("a", 1)]), "twice"),
        (Assign([("a", port) for port in range(5)]), "on a, which has 4 slots"),
    ],
)
def test_an_impossible_request_is_refused(event, reason):
    with pytest.raises(RefusedError, match=reason):
        Job(2, min_size=2, max_size=12).send(event)


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_events_keeps_the_rules(seed):
    choose, job = random.Random(seed), Job(3, "abc", 2, cooldown=0, replace=seed % 2 == 0)
    for _ in range(200):
        before, name = job.record, choose.choice("bc")
        worker = choose.choice(list(before.workers)[1:] or [-1])
        job.send(
            choose.choice(
                [
                    *(Resize(choose.randint(1, 6), fit=True), offer(name, 2, grow=True)),
                    *(Ready(worker), Synced(worker), Exited(worker, 1), Committed(before.version)),
                    *(
                        VersionFailed(before.version, [worker]),
                        Drain(name.upper()),
                        Withdraw(name.upper()),
                    ),
                ]
            )
        )
        after = job.record
        survivors = [member for member in before.members if member in after.members]
        assert after.members[: len(survivors)] == survivors and survivors[0] == 0
        assert after.version > before.version or after.members == before.members
        seats = [
            (w.host, w.slot) for w in after.workers.values() if w.status != WorkerStatus.QUEUED
        ]
        assert len(set(seats)) == len(seats)
    job.settle()
    assert len(job.record.members) == min(job.record.size, job.record.slots)
    job.send(Stop())
    job.settle()
    assert job.record.outcome.status == 0 and not job.record.workers


def test_a_record_of_another_format_is_refused():
    with pytest.raises(StoreError, match="format 1, not 4"):
        JobRecord.decode(b"[1, {}]")


@pytest.mark.parametrize("place", ["tcp", "redis"], indirect=True)
def test_racing_launchers_lose_no_event_and_a_silent_one_loses_its_hosts(place):
    records = queue.SimpleQueue()
    with place.open() as store, ThreadPoolExecutor(6) as pool:
        registry = RecordStore(store)
        registry.open(JobPolicy(heartbeat_timeout=0.5), 7, offer("a", 1))
        list(pool.map(lambda name: registry.apply(offer(name, 1)), "bcdefg"))
        assert len(registry.read().members) == 7
        watch = RecordWatcher(place.open(), lambda record, _: records.put(record), launcher="A")
        while (record := records.get(timeout=30)).launchers != ["A"]:
            pass
        watch.close()
        assert record.members == [0] and "silent" in record.last_failure.reason
        if store.persistent:
            assert registry.open(JobPolicy(), 1, offer("z")).token != record.token


@pytest.mark.parametrize("place", ["tcp"], indirect=True)
@pytest.mark.parametrize("size", [1, 2, 6], ids=["a change", "no change", "refused"])
def test_a_known_record_that_is_out_of_date_decides_nothing(place, size):
    with place.open() as store:
        registry = RecordStore(store)
        old = registry.open(JobPolicy(), 2, offer("a"))
        registry.apply(offer("b"), Resize(3))
        record = registry.apply(Resize(size), known=(old, old.encode()))
        assert (record.size, record.launchers) == (size, ["A", "B"])
        assert registry.read() == record
