"""With a round trip of 100 ms, the default timeouts still tell a break from a death."""

import time

import pytest
from faults.test_giving_up import expect_loss, start_calling
from faults.test_odd_peers import call, start_routers

from support.traffic import job_on_hosts

pytestmark = pytest.mark.slow


def test_a_client_that_cannot_be_dialled_outlives_a_reset(env):
    with job_on_hosts(2, round_trip=0.1, env=env) as job:
        options = {"advertise": f"{job.hosts[0].address}:7999"}
        client, server = start_routers(job, f"{job.hosts[0].address}:0", options, encrypt=bool(env))
        for host in (*job.hosts, None):
            job.run(call, "send", server, "x", "text", on=[0])
            assert job.run(call, "recv", client, "x", on=[1]) == [repr(b"text")]
            assert host is None or host.reset()
        job.finish()


@pytest.mark.long
@pytest.mark.alone
def test_calls_outlive_resets_and_a_killed_rank_is_named(env):
    with job_on_hosts(3, round_trip=0.1, env=env) as job:
        with job.busy(1 << 24):
            for host in job.hosts:
                job.until(host.reset, "connection to reset")
                job.advance()
        start_calling(job, 0)
        job.dismiss(0)
        killed = time.monotonic()
        job.ranks[0].process.kill()
        expect_loss(job, 0, killed, killed + 2)
