"""Faults that a job rides out. Its ranks compare every result with NumPy's."""

import ctypes
import itertools
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import kungfu as kf
from support.chaos import chaos
from support.jobs import report
from support.namespaces import Filter
from support.reference import assert_same, reduced, values
from support.traffic import job_on_hosts

pytestmark = pytest.mark.slow


def between(host, other):
    return [each for each in host.connections() if each.remote.startswith(f"{other.address}:")]


def is_readable_on_the_wire(member):
    text, other = b"for your eyes only", 1 - member.rank
    x = np.frombuffer(text * 100, "uint8")
    calls = [
        lambda: kf.all_gather(x),
        lambda: kf.sendrecv(x, other, other),
        lambda: swap_through_routers(member, x),
    ]

    def is_readable(call):
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x800)) as capture:
            kf.barrier()
            call()
            captured = b""
            with suppress(BlockingIOError):
                while True:
                    captured += capture.recv(1 << 16, socket.MSG_DONTWAIT)
        # The other's next call must not be taken for this one.
        kf.barrier()
        assert len(captured) > x.size
        return text in captured

    return [*map(is_readable, calls)]


def swap_through_routers(member, x):
    peer = member.peers[1 - member.rank]
    member.submit(member.router.send(peer, "swap", x)).result()
    return member.submit(member.router.recv(peer, "swap")).result()


@pytest.mark.parametrize("env", ["plain", "certificates"], indirect=True)
def test_resets_busy_and_idle_and_again_and_again(env):
    with job_on_hosts(3, env=env) as job:
        with job.busy(1 << 18):
            # Every kind of connection between two ranks, at either end.
            near, far, _ = job.hosts
            for host, other in [(near, far), (far, near)]:
                resets = 0
                for connection in between(host, other):
                    resets += len(host.reset(connection))
                    job.advance()
                assert resets >= 6
            for host in job.hosts * 10:
                job.until(host.reset, "connection to reset")
        for rank, host in enumerate(job.hosts):
            before = job.link_faults()[0][rank]
            job.until(host.reset, "connection to reset")
            job.until(lambda: (job.link_faults()[0][rank] > before).all(), "resume")  # noqa: B023
        with job.busy():
            pass
        assert not job.link_faults()[1].any()
        assert f"resumed the link to {far.address}:" in job.ranks[0].output
        job.finish()


@pytest.mark.parametrize("env", ["plain", "encrypted", "certificates"], indirect=True)
def test_only_encryption_hides_payloads_also_after_a_resume(env):
    with job_on_hosts(2, env=env) as job:
        for _ in range(2):
            assert job.run(is_readable_on_the_wire) == [[not env] * 3] * 2
            assert job.hosts[0].reset()


def test_resets_and_damage_at_each_step_of_resuming(env):
    """The job is idle, so whatever travels after a reset belongs to the handshake."""

    def disturb(host, step, offset):
        resumes = job.link_faults()[0].sum()
        known = job.hosts[0].connections()
        if offset is None:
            fault = host.drop_data(f"numgen inc mod 1000 >= {step}")
        else:
            fault = host.damage(f"@ih,0,8 >= 0 numgen inc mod 1000 >= {step}", offset=offset)
        with fault:
            assert job.hosts[0].reset(max(known, key=lambda connection: connection.sent))
            job.until(lambda: fault.packets, "handshake")
            if offset is None:
                assert job.hosts[0].reset(*{*job.hosts[0].connections()} - {*known})
        job.until(lambda: job.link_faults()[0].sum() >= resumes + 2, "resume", timeout=8)

    with job_on_hosts(2, link_timeout=12, env=env) as job:
        # These hit the magic, version, length and HMAC, or the like in TLS's hellos.
        for host, offset in itertools.product(job.hosts, [None, 0, 6, 8, 20]):
            for step in range(3 if env else 2):
                disturb(host, step, offset)
            with job.busy(1000):
                pass
        job.finish()


def test_a_damaged_welcome_and_then_an_outage_is_no_death():
    """The acceptor has resumed when the dialler hangs up, and neither can then reach the other."""
    with job_on_hosts(2) as job:
        near, far = job.hosts
        syn = "tcp flags == syn"
        with (
            Filter(near, input=f"{syn} counter drop"),
            Filter(far, input=f"{syn} numgen inc mod 1000 >= 1 counter drop") as outage,
            near.damage("@ih,0,8 >= 0 numgen inc mod 1000 >= 1", offset=20) as damage,
        ):
            listening = near.run("ss", "-ltn").split()
            assert near.reset(next(x for x in near.connections() if x.local not in listening))
            job.until(lambda: damage.packets and outage.packets, "second dial")
            time.sleep(0.8)
        with job.busy(1000):
            job.advance(200)
        job.finish()


def test_damaged_bytes_are_sent_again(env):
    small = "meta length < 200"
    # Each field of a record's header, the payloads of small and large packets, and bursts.
    faults = [*((small, offset, 1) for offset in range(0, 40, 2)), ("", 0, 3), ("", 30, 3)]
    faults += [("meta length > 8000", offset, 2) for offset in (0, 8, 12, 16, 1000, 7001, 30_000)]
    with job_on_hosts(3, link_timeout=12, env=env) as job:
        with job.busy():
            for host, (match, offset, packets) in zip(itertools.cycle(job.hosts), faults):
                with host.damage(match, offset=offset, packets=packets) as damage:
                    job.until(lambda: damage.packets, "damage")
                job.advance()
        bad_records = job.link_faults()[1]
        # TCP discards a damaged packet that it already had.
        assert bad_records.sum() > len(faults) / 2 and bad_records.sum(axis=0).all()
        assert all("damaged data" in rank.output for rank in job.ranks)
        job.finish()


@pytest.mark.alone
def test_dark_flows_are_dialled_again_and_an_outage_is_waited_out(env):
    def await_replacement(host, connections):
        with ExitStack() as stack:
            filters = [stack.enter_context(host.darken(each)) for each in connections]
            job.until(lambda: not {*connections} & {*host.connections()}, "redial", timeout=4)
            # One that only asks after a link may have ended by itself.
            assert sum(each.packets > 0 for each in filters) > len(filters) / 2

    with job_on_hosts(3, link_timeout=4, env=env) as job:
        near, _, far = job.hosts
        with job.busy():
            job.advance()
            await_replacement(near, [max(near.connections(), key=lambda each: each.sent)])
            job.advance()
            lost = far.retransmissions
            far.go_dark()
            time.sleep(3.7)
            far.come_back()
            assert far.retransmissions > lost
        if not env:
            # Idle ones, of every kind, whichever end dialled them.
            await_replacement(far, between(far, near))
            with job.busy():
                pass
        job.finish()


def say_last_words(member, sender):
    """The sender gets what it needs, and returns though nothing of its own has arrived."""
    peer, inputs = member.peers[1 - member.rank], [values(rank, 10) for rank in range(2)]
    assert_same(kf.all_reduce(inputs[member.rank]), reduced(inputs))
    if member.rank == sender:
        kf.send(inputs[0], 1 - sender)
        member.submit(member.router.send(peer, "last", inputs[1])).result()
    else:
        assert_same(kf.recv(sender), inputs[0])
        assert member.submit(member.router.recv(peer, "last")).result() == inputs[1].tobytes()


@pytest.mark.parametrize(("env", "sender"), [("plain", 0), ("encrypted", 1)], indirect=["env"])
def test_the_last_bytes_before_a_rank_idles_or_exits_are_sent_again(env, sender):
    with job_on_hosts(2, env=env) as job:
        for rank, exits in [(sender, False), (1 - sender, False), (sender, True)]:
            job.run(say_last_words, rank)
            receiver = job.hosts[1 - rank]
            with receiver.drop_data() as dropped:
                job.start(say_last_words, rank)
                job.results(on=[rank])
                if exits:
                    job.dismiss(rank)
                    # Long enough to have gone, if it did not wait.
                    time.sleep(0.5)
                # This empties the sender's kernel, so TCP cannot make up for the loss.
                assert dropped.packets and receiver.reset()
            job.results()
        job.finish()


def open_group(member):
    member.group = kf.new_group(range(member.size))


def close_group(member):
    member.group.close()


def test_closing_a_group_over_broken_links_loses_no_rank():
    """Rank 2 hears through rank 0 that rank 1 has left, and so owes rank 1 no goodbye."""
    with job_on_hosts(4) as job:
        job.run(open_group)
        match = f"ip saddr {job.hosts[1].address}"
        with job.hosts[3].drop_data(match):
            with job.hosts[2].drop_data(match):
                assert job.hosts[1].reset(*between(job.hosts[1], job.hosts[2]))
                assert job.hosts[1].reset(*between(job.hosts[1], job.hosts[3]))
                for rank in (1, 2):
                    job.start(close_group, on=[rank])
                    time.sleep(0.1)
            job.results(on=[2])
        job.results(on=[1])
        job.run(close_group, on=[0, 3])
        with job.busy(1000):
            job.advance(200)
        job.finish()


def flood(member):
    """Rank 0 sends all that needs no receive, which is more than a new socket holds."""
    for x in (values(number, 60_000) for number in range(15)):
        if member.rank == 0:
            kf.send(x, 1)
            member.submit(member.router.send(member.peers[1], "flood", x)).result()
        elif member.rank == 1:
            assert_same(kf.recv(0), x)
            data = member.submit(member.router.recv(member.peers[0], "flood")).result()
            assert data == x.tobytes()


def hold_the_gil(member, seconds):
    report("holding")
    ctypes.PyDLL(None).sleep(seconds)


def freeze(rank):
    rank.process.send_signal(signal.SIGSTOP)
    os.waitpid(rank.process.pid, os.WUNTRACED)


def sleeps_for(rank, seconds):
    """Whether none of its threads runs for so long."""
    process = psutil.Process(rank.process.pid)

    def usage():
        switches = [psutil.Process(each.id).num_ctx_switches() for each in process.threads()]
        return switches, process.cpu_times()

    before = usage()
    time.sleep(seconds)
    return usage() == before


def test_a_slow_receiver_causes_no_resume_and_idle_links_cost_nothing():
    with job_on_hosts(3, link_timeout=2) as job:
        freeze(job.ranks[1])
        job.start(flood)
        job.until(lambda: "persist" in job.hosts[0].run("ss", "-tno"), "closed window")
        # A router looks at its links for two seconds after their last use.
        time.sleep(2)
        job.until(lambda: sleeps_for(job.ranks[2], 2), "rest", timeout=10)
        job.ranks[1].process.send_signal(signal.SIGCONT)
        job.results()
        assert not job.link_faults().any()
        job.finish()


def test_a_reset_while_peers_are_frozen_or_hold_the_gil_only_delays():
    """Rank 1 has one below it and one above, so it both dials and is dialled."""
    with job_on_hosts(3, link_timeout=2) as job:
        freeze(job.ranks[0])
        job.start(hold_the_gil, 4, on=[2])
        job.ranks[2].await_report("holding")
        with job.busy():
            assert job.hosts[1].reset()
            time.sleep(4)
            job.ranks[0].process.send_signal(signal.SIGCONT)
        assert job.link_faults()[0].all()
        job.finish()


def test_a_short_chaos(env):
    assert chaos(20, seed=1, encrypt=bool(env), largest=8 << 20).total() == 20
