"""Peers that cannot be dialled, or that vanish at an awkward moment. Each is judged rightly."""

import os
import time

import numpy as np
import pytest

import kungfu as kf
from kungfu.cluster import open_store
from kungfu.transport import PeerGoneError, Router
from support import require_program
from support.jobs import report
from support.namespaces import Filter
from support.services import running
from support.traffic import job_on_hosts

pytestmark = pytest.mark.slow


def broadcast_and_vanish(member):
    x = np.arange(1 << 21)
    result = kf.broadcast(x * (member.rank == 0))
    if member.rank == 0:
        os._exit(0)
    return bool((result == x).all())


def test_a_rank_that_exits_with_no_goodbye_has_finished_its_last_call():
    with job_on_hosts(2) as job:
        # On a slow link, the end of the array is still in the sender's kernel when it exits.
        job.hosts[0].run(
            "tc", *"qdisc add dev eth0 root tbf rate 1gbit burst 256k limit 8m".split()
        )
        job.start(broadcast_and_vanish)
        job.dismiss(0)
        assert job.results(on=[1]) == [True]


def start_router(member, address, options):
    member.other = Router(address, **options)
    member.submit(member.other.start()).result()
    return member.other.address


def call(member, method, *arguments):
    """Calls that router. Text is sent and received as bytes."""
    arguments = [each.encode() if index == 2 else each for index, each in enumerate(arguments)]
    report("calling")
    try:
        return repr(member.submit(getattr(member.other, method)(*arguments)).result(timeout=20))
    except PeerGoneError as error:
        return str(error)


def start_routers(job, client_address, client_options=(), **options):
    server_address = f"{job.hosts[1].address}:7001"
    (client,) = job.run(start_router, client_address, dict(client_options) | options, on=[0])
    return client, *job.run(start_router, server_address, options, on=[1])


def block_the_loop(member):
    async def block():
        report("blocked")
        time.sleep(60)

    member.submit(block())


@pytest.mark.alone
@pytest.mark.parametrize(
    ("address", "options"), [("127.0.0.1:0", {}), ("10.0.0.1:0", {"advertise": "10.0.0.1:7999"})]
)
def test_a_client_that_cannot_be_dialled_outlives_a_reset_but_not_its_death(address, options):
    with job_on_hosts(2) as job:
        client, server = start_routers(job, address, options)
        for text in ("before", "after"):
            job.run(call, "send", server, "x", text, on=[0])
            assert job.run(call, "recv", client, "x", on=[1]) == [repr(text.encode())]
            if text == "before":
                assert job.hosts[0].reset()
        # With input unread, its kernel resets the connection in place of closing it.
        job.run(block_the_loop, on=[0])
        job.ranks[0].await_report("blocked")
        job.run(call, "send", client, "x", "unread", on=[1])
        job.dismiss(0)
        killed = time.monotonic()
        job.ranks[0].process.kill()
        assert "is killed" in job.run(call, "recv", client, "x", on=[1])[0]
        assert time.monotonic() - killed < 1


@pytest.mark.alone
def test_a_death_is_believed_though_the_host_then_drops_our_dial():
    with job_on_hosts(2) as job:
        client, server = start_routers(job, "10.0.0.1:0")
        job.run(call, "send", server, "x", "", on=[0])
        job.run(call, "recv", client, "x", on=[1])
        with Filter(job.hosts[1], input="tcp flags == syn counter drop") as dials:
            job.dismiss(1)
            killed = time.monotonic()
            job.ranks[1].process.kill()
            assert "is killed" in job.run(call, "recv", server, "x", on=[0])[0]
            assert time.monotonic() - killed < 1 and dials.packets


def test_an_acceptor_whose_welcome_is_never_acknowledged_gives_up():
    with job_on_hosts(2) as job:
        client, server = start_routers(job, "10.0.0.1:0", link_timeout=2)
        with job.hosts[0].drop_data("tcp sport 7001 numgen inc mod 1000 >= 1") as welcomes:
            job.start(call, "send", server, "x", "", on=[0])
            job.until(lambda: welcomes.packets, "welcome")
            job.hosts[0].go_dark()
            assert "no answer for 2 s" in job.run(call, "recv", client, "x", on=[1])[0]


def write(member, *values):
    if not hasattr(member, "store"):
        member.store = open_store("redis://10.0.0.2:6379", job_id="job", timeout=30)
    for value in values:
        member.store.set("key", value.encode())
    return member.store.get("key").decode()


def test_a_write_to_redis_that_was_given_up_never_arrives(tmp_path):
    with job_on_hosts(2) as job:
        near, far = job.hosts
        options = [
            "--bind",
            far.address,
            "--protected-mode",
            "no",
            "--logfile",
            "log",
            "--save",
            "",
        ]
        with running([*far.prefix, require_program("redis-server"), *options], cwd=tmp_path):
            job.run(write, "first", on=[0])
            (connection,) = [each for each in far.connections() if each.local.endswith(":6379")]
            with far.darken(connection) as darkness:
                assert job.run(write, "stale", "last", on=[0]) == ["last"]
            # A socket that lingered would go on sending it.
            assert darkness.packets and f"{connection.remote} " not in near.run("ss", "-tan")
