"""Launchers that are given no secret and no job id, and encryption keyed from the secret."""

import pytest

from support.config_server import config_server
from support.sums import SUM

ADVICE = "copy ~/.config/kungfu/secret to each, or set KUNGFU_JOB_SECRET"


@pytest.mark.slow
def test_launchers_of_different_homes_all_fail_long_before_their_timeout(launcher, port):
    shared = f"-rendezvous file://{launcher.folder}/store -job-id"
    jobs = [
        launcher.start(
            f"-q -np 2 -H 127.0.{n}.1,127.0.{n}.2 -self 127.0.{n}.{host} -port {port} {flags}",
            SUM,
            env={"HOME": str(launcher.folder / f"home{host}")},
        )
        for n, flags in enumerate(["", "-min-np 2", f"{shared} a", f"{shared} b -min-np 2"])
        for host in (1, 2)
    ]
    for job in jobs:
        assert ADVICE in job.wait(1).err and not job.lines


def test_launchers_of_one_home_need_no_set_up_and_show_no_secret(launcher, port):
    flags = f"-log-level debug -np 2 -H 127.0.0.1,127.0.0.2 -port {port}"
    home = {"HOME": str(launcher.folder)}
    jobs = [launcher.start(flags, f"-self 127.0.0.{n}", SUM, env=home) for n in (1, 2)]
    assert [job.wait().lines for job in jobs] == [["0 2 11"], ["1 2 11"]]
    secret = (launcher.folder / ".config/kungfu/secret").read_text().strip()
    assert not any(secret in job.out + job.err for job in jobs)


def test_only_a_launcher_that_others_join_needs_a_home(launcher):
    homeless = {"HOME": "/dev/null"}
    for flags in ("-q -np 2", "-q -np 2 -min-np 2"):
        assert launcher.start(flags, SUM, env=homeless).wait().lines == ["0 2 11", "1 2 11"]
    job = launcher.start("-np 2 -H 127.0.0.1,127.0.0.2 -self 127.0.0.2 true", env=homeless)
    assert "none can be kept" in job.wait(2).err


def test_a_launcher_starts_nothing_under_a_config_server_of_another_home(launcher):
    with config_server(env={"HOME": str(launcher.folder)}) as (url, _):
        job = launcher.start(f"-q -w -config-server {url}", SUM).wait(1)
    assert ADVICE in job.err and not job.lines


@pytest.mark.parametrize("kind", ["", "-min-np 1"])
def test_separate_launchers_need_a_job_id_in_a_shared_store(launcher, kind):
    flags = f"-np 2 -H 127.0.0.1,127.0.0.2 -self 127.0.0.1 -rendezvous file://{launcher.folder}"
    assert "KUNGFU_JOB_ID" in launcher.start(flags, kind, "true").wait(2).err


def test_encryption_reaches_the_routers(launcher):
    script = """
        import os, kungfu as kf
        if os.environ["RANK"] == "1":
            del os.environ["KUNGFU_ENCRYPT"]
        kf.init()
    """
    job = launcher.start("-q -encrypt -np 2 -H 127.0.0.1,127.0.0.2", script=script)
    assert "TLS" in job.wait(1).err


def test_the_public_secret_cannot_key_encryption(launcher):
    env = {"KUNGFU_JOB_SECRET": "insecure", "KUNGFU_ENCRYPT": "on"}
    refused = launcher.start("-min-np 1 echo ran", env=env).wait(2)
    assert "everybody knows the secret" in refused.err and not refused.lines
    for way_out in ("-encrypt=false", "-x KUNGFU_TLS_CERT=job.pem"):
        assert launcher.start(way_out, "-min-np 1 echo ran", env=env).wait().lines == ["ran"]
