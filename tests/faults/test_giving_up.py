"""Faults that end a job, with an error that names the cause and comes on time."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kungfu as kf
from kungfu.transport.protocol import Handshake
from support.jobs import ranks, report, report_error
from support.namespaces import bridged_hosts
from support.traffic import job_on_hosts


def call_until_lost(member, victim):
    """Returns how a collective, a message and the embedded router each failed."""
    other, x = victim if member.rank != victim else 1, np.ones(10_000)

    def reduce():
        while True:
            assert (kf.all_reduce(x) == member.size).all()
            time.sleep(0.01)

    def fail(call):
        with pytest.raises(kf.KungFuError) as caught:
            call()
        return type(caught.value).__name__, str(caught.value), time.monotonic()

    receives = [
        kf.recv_async(other, name="never").wait,
        member.submit(member.router.recv(member.peers[other], "never")).result,
    ]
    kf.barrier()
    report("calling")
    with ThreadPoolExecutor() as pool:
        return [*pool.map(fail, [reduce, *receives])]


def start_calling(job, victim):
    job.start(call_until_lost, victim)
    for rank in job.ranks:
        rank.await_report("calling")


def expect_loss(job, victim, earliest, latest):
    for errors in job.results(on=[rank for rank in range(3) if rank != victim]):
        types, texts, times = zip(*errors, strict=True)
        assert types == ("PeerLostError", "PeerLostError", "PeerGoneError"), errors
        assert f"rank {victim}" in texts[0] and f"rank {victim}" in texts[1], errors
        assert job.hosts[victim].address in texts[2]
        assert earliest <= min(times) and max(times) < latest, (earliest, latest, errors)


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "victim"), [("plain", 0), ("plain", 2), ("encrypted", 1)], indirect=["env"]
)
def test_a_killed_rank_is_named_within_a_second_though_links_resume(env, victim):
    with job_on_hosts(3, env=env) as job:
        assert job.hosts[victim].reset()
        start_calling(job, victim)
        job.dismiss(victim)
        killed = time.monotonic()
        job.ranks[victim].process.kill()
        expect_loss(job, victim, killed, killed + 1)


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize(("env", "victim"), [("plain", 2), ("encrypted", 0)], indirect=["env"])
def test_a_lasting_outage_is_a_loss_at_the_link_timeout(env, victim):
    with job_on_hosts(3, link_timeout=2, env=env) as job:
        start_calling(job, victim)
        cut = time.monotonic()
        job.hosts[victim].go_dark()
        expect_loss(job, victim, cut + 2, cut + 4.5)
        ((error, *_), *_) = job.results()[victim]
        assert error == "PeerLostError"


def pass_large_arrays(member):
    """From rank 0 to rank 1. Returns the errors of a collective and of the embedded router."""
    x, router, peer = np.ones(1 << 20), member.router, member.peers[1 - member.rank]
    message = member.submit(router.recv(peer, "x") if member.rank else router.send(peer, "x", x))
    with pytest.raises(kf.KungFuError) as first:
        kf.broadcast(x)
        kf.barrier()
    with pytest.raises(kf.KungFuError) as second:
        message.result()
    return str(first.value), str(second.value)


@pytest.mark.slow
def test_a_link_that_keeps_damaging_is_named(env):
    with job_on_hosts(2, env=env) as job:
        # Handshakes are shorter, and get through.
        with job.hosts[1].damage(offset=3000, packets=None) as damage:
            _, errors = job.run(pass_large_arrays)
        assert damage.packets > 2
        for text in errors:
            assert "keeps damaging" in text
            assert all(f"{host.address}:" in text for host in job.hosts), text


def join_as_another_release(odd_rank):
    if os.environ["KUNGFU_RANK"] == str(odd_rank):
        sys.modules[Handshake.__module__].PROTOCOL_VERSION -= 1
        os.environ.pop("KUNGFU_ENCRYPT", None)
    report("joining")
    try:
        kf.init()
    except kf.KungFuError as error:
        report_error(error)


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_a_rank_of_another_release_is_refused_at_once(env, odd_rank):
    with bridged_hosts(2) as hosts:
        addresses, prefixes = [host.address for host in hosts], [host.prefix for host in hosts]
        with ranks(join_as_another_release, addresses, odd_rank, env=env, prefixes=prefixes) as job:
            for rank in job:
                rank.await_report("joining")
            # A rank that retried would do so for the five minutes of the join timeout.
            # An earlier release that is dialled with TLS sees only a stranger.
            for rank in job[:1] if env and odd_rank else job:
                assert "the same release" in rank.await_report("error", timeout=10)["text"]
