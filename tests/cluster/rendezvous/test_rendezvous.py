"""Ranks as threads. test_rendezvous_processes.py has what needs them to die, fork or be far."""

import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from kungfu.cluster import RendezvousError
from kungfu.cluster.environment import MAX_JOB_SIZE, Job, Settings
from kungfu.cluster.hosts import this_process
from kungfu.cluster.rendezvous import (
    JoinTimer,
    Participant,
    Rendezvous,
    RendezvousRound,
    lost_reports,
    mark_exited,
)
from kungfu.cluster.stores import SocketStore, open_store
from support.services import store_server


def only(*kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


@pytest.fixture
def join():
    """Starts a rank's exchange on a thread. The future's `.rendezvous` stays open."""
    with ExitStack() as stack, ThreadPoolExecutor(64) as pool:

        def start(job, timeout=30, address=None):
            rendezvous = Rendezvous(job, Settings(join_timeout=timeout))
            stack.callback(rendezvous.close)
            future = pool.submit(rendezvous.exchange, address or f"127.0.0.1:{job.rank}")
            future.rendezvous = rendezvous
            return future

        yield start


def addresses(size):
    return [f"127.0.0.1:{rank}" for rank in range(size)]


def error_of(future):
    with pytest.raises(RendezvousError) as caught:
        future.result()
    return caught.value


def run_sessions(place, size, sessions, **changes):
    """Every rank joins and leaves at its own pace, so that sessions overlap."""

    def run(rank):
        pace = random.Random(rank)
        for generation in range(sessions):
            time.sleep(pace.choice([0, 0, 0.03]))
            job = place.job(rank, size, **changes)
            with closing(Rendezvous(job, Settings(join_timeout=30), generation)) as rendezvous:
                found = rendezvous.exchange(f"127.0.0.{generation}:{rank}")
                assert found == [f"127.0.0.{generation}:{each}" for each in range(size)]
                time.sleep(pace.choice([0, 0, 0.03]))

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(run, range(size)))
    assert not [thread for thread in threading.enumerate() if thread.name == "kungfu-pings"]


def test_ranks_meet_again_and_again(place):
    run_sessions(place, 4, 6)


def test_rank_0_serves_each_session_and_frees_the_address(unserved):
    run_sessions(unserved, 4, 12, launcher="srun")
    with pytest.raises(RendezvousError, match="refused"):
        unserved.open(timeout=0)


@only("file")
def test_a_job_that_ends_well_leaves_no_keys(place, tmp_path):
    run_sessions(place, 3, 1)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]


@only("tcp")
def test_requests_grow_no_faster_than_the_job(place, join, monkeypatch):
    requests = []
    ask = SocketStore.request
    monkeypatch.setattr(SocketStore, "request", lambda *call: requests.append(1) or ask(*call))
    ranks = [join(place.job(rank, 48)) for rank in range(48)]
    assert [rank.result() for rank in ranks] == [addresses(48)] * 48
    assert len(requests) < 48 * 48


@only("etcd")
def test_the_strictest_store_holds_the_addresses_of_the_largest_job(place):
    longest = [f"[{':'.join(['ffff'] * 8)}]:65535"] * MAX_JOB_SIZE
    record = RendezvousRound(this_process(), "0" * 16, 0, MAX_JOB_SIZE, "0" * 16, longest).encode()
    with place.open() as store:
        store.set("round", record)
        assert store.compare_and_set("round", record, record)


def test_alone_needs_no_store():
    with closing(Rendezvous(Job(0, 1, "::1", 0, "job", b"", None), Settings())) as rendezvous:
        assert rendezvous.exchange("[::1]:1") == ["[::1]:1"]
        rendezvous.report_lost([0])


@only("tcp", "file")
@pytest.mark.parametrize(("present", "missing"), [((0, 2), (1, 3)), ((1, 2), (0, 3))])
def test_a_timeout_lists_the_missing_after_one_warning(
    place, join, present, missing, monkeypatch, caplog
):
    monkeypatch.setattr(JoinTimer, "warn_after", 0.4)
    named = f"for rank {missing[0]}, rank 3 to join"
    for future in [join(place.job(rank, 4), timeout=1.2) for rank in present]:
        error = error_of(future)
        assert (error.ranks, error.lost) == (missing, False)
        assert f"1.2 s {named}" in str(error)
    assert [named in record.getMessage() for record in caplog.records] == [True, True]
    # What they left behind is no obstacle.
    again = [join(place.job(rank, 4)) for rank in (3, 2, 1, 0)]
    assert [rank.result() for rank in again] == [addresses(4)] * 4


def test_a_rank_that_gave_up_first_is_not_blamed(unserved, join):
    patient = [join(unserved.job(rank, 4, launcher="srun"), 1 + 30 * rank) for rank in (0, 2)]
    hasty = join(unserved.job(1, 4, launcher="srun"), 0.6)
    assert [error_of(rank).ranks for rank in [hasty, *patient]] == [(3,)] * 3


def test_without_the_rank_that_serves_it_is_the_one_missing(unserved, join):
    error = error_of(join(unserved.job(1, 2, launcher="srun"), 0.2))
    assert error.ranks == (0,)
    assert unserved.url in str(error)


@pytest.mark.parametrize("unserved", ["tcp"], indirect=True)
@pytest.mark.parametrize("listens", [True, False])
def test_rank_0_names_a_port_that_it_cannot_have(unserved, join, listens):
    port = int(unserved.url.rpartition(":")[2])
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", port))
        if listens:
            holder.listen()
        error = error_of(join(unserved.job(0, 2, launcher="hand"), 100))
    assert f"port {port} is already in use" in str(error)


def test_a_rank_that_exits_without_joining_fails_the_rest(place, join):
    with place.open() as launcher:
        early = join(place.job(1, 4))
        time.sleep(0.1)
        mark_exited(launcher, 3)
        errors = [error_of(early), error_of(join(place.job(0, 4))), error_of(join(place.job(2, 4)))]
    assert [(error.ranks, error.lost) for error in errors] == [((3,), True)] * 3
    assert "rank 3 exited without joining" in str(errors[0])


def test_the_launcher_reads_whose_loss_made_a_rank_fail(place, join):
    ranks = [join(place.job(rank, 3)) for rank in range(3)]
    assert [rank.result() for rank in ranks] == [addresses(3)] * 3
    with place.open() as launcher:
        assert lost_reports(launcher) == {}
        ranks[0].rendezvous.report_lost([2, 1])
        ranks[2].rendezvous.report_lost(iter([1]))
        assert lost_reports(launcher) == {0: (1, 2), 2: (1,)}


def test_a_rank_can_report_that_joining_failed_and_outlives_the_store(join):
    with store_server("job", b"") as url:
        job = Job(1, 2, "127.0.0.1", 0, "job", b"", url)
        rank = join(job)
        with open_store(url, job_id="job", secret=b"", timeout=30) as launcher:
            mark_exited(launcher, 0)
            rank.rendezvous.report_lost(error_of(rank).ranks)
            assert lost_reports(launcher) == {1: (0,)}
    rank.rendezvous.report_lost([0])
    rank.rendezvous.close()
    rank.rendezvous.report_lost([0])


@pytest.mark.slow
def test_a_live_job_turns_away_all_who_use_its_id(place, join, monkeypatch):
    monkeypatch.setattr(Participant, "crash_grace", 0.1)
    first = [join(place.job(rank, 3)) for rank in (0, 1)]
    with place.open() as store:
        assert store.wait({"seat/1": None}, 30)

    def expect_refusals(*ranks):
        twins = {rank: join(place.job(rank, 3), address="127.0.0.9:9") for rank in ranks}
        others = [join(place.job(2, 4)), join(place.job(2, 3, launch="another srun"))]
        for rank, twin in twins.items():
            assert f"rank {rank} of job {place.job_id!r} is claimed twice" in str(error_of(twin))
        assert "has 3 ranks, while rank 2 expects 4" in str(error_of(others[0]))
        assert "A second live job has the id" in str(error_of(others[1]))

    expect_refusals(0, 1)
    first.append(join(place.job(2, 3)))
    assert [rank.result() for rank in first] == [addresses(3)] * 3
    expect_refusals(0, 1, 2)


@only("file")
def test_a_rank_with_another_secret_is_told_so_by_any_store(place, join, monkeypatch):
    monkeypatch.setattr(Participant, "crash_grace", 0.1)
    leader = join(place.job(0, 2))
    assert "another secret" in str(error_of(join(place.job(1, 2, secret=b"guess"))))
    assert join(place.job(1, 2)).result() == leader.result() == addresses(2)


@only("file")
def test_damaged_keys_do_no_harm(place, join):
    with place.open() as store:
        damage = [b"[" * 5000, b"\xff", b"[[[], [Infinity]]]", b'{"process": 1}', b"null"]
        for key, value in zip(
            ["round", "seat/1", "exits", "arrival/0", "lost/size"], damage, strict=True
        ):
            store.set(key, value)
        assert lost_reports(store) == {}
    ranks = [join(place.job(rank, 2)) for rank in range(2)]
    assert [rank.result() for rank in ranks] == [addresses(2)] * 2
