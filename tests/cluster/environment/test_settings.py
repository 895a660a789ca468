import logging
import re
import socket
from dataclasses import replace

import pytest

from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import Job, Settings, discover_job, parse_duration
from kungfu.transport.secret import read_secret
from support import ROOT


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("200ms", 0.2),
        ("1m30s", 90),
        ("1h2m3s4ms", 3723.004),
        ("1.5h", 5400),
        (".5s", 0.5),
        ("7us", 7e-6),
        ("7\N{MICRO SIGN}s", 7e-6),
        ("9ns", 9e-9),
        (" 2.5\r\n", 2.5),
        ("0", 0),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "s", "-1s", "1m30", "1d", "nan", "inf", "1e3", "9" * 400])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_defaults_hold_for_unset_and_empty_variables():
    expected = Settings(1800, 30, 30, 300, "AUTO", True, socket.AF_UNSPEC, None, None, None)
    assert Settings.from_environ({}) == expected
    assert Settings.from_environ({"KUNGFU_TIMEOUT": "", "KUNGFU_TLS_CA": " "}) == expected


def test_every_setting_is_read():
    tls = (__file__, str(ROOT / "README.md"), str(ROOT / "Makefile"))
    environ = {
        "KUNGFU_TIMEOUT": "2m",
        "KUNGFU_STALL_WARNING": "5",
        "KUNGFU_LINK_TIMEOUT": "7s",
        "KUNGFU_JOIN_TIMEOUT": "1h",
        "KUNGFU_ALLREDUCE_STRATEGY": "RING",
        "KUNGFU_SHARED_MEMORY": "Off",
        "KUNGFU_IP_FAMILY": "6",
        "KUNGFU_TUNING": "tuned.json",
        "KUNGFU_CONFIG_LOG_LEVEL": "WARN",
    } | dict(zip(["KUNGFU_TLS_CERT", "KUNGFU_TLS_KEY", "KUNGFU_TLS_CA"], tls, strict=True))
    expected = Settings(
        120, 5, 7, 3600, "RING", False, socket.AF_INET6, tls, "tuned.json", logging.WARNING
    )
    older = {
        "KUNGFU_CONFIG_ENABLE_STALL_DETECTION": "true",
        "KUNGFU_CONFIG_WAIT_RUNNER_TIMEOUT": "9",
    }
    assert Settings.from_environ(environ | older) == expected
    assert Settings.from_environ(older) == Settings(stall_warning=3, join_timeout=9)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"KUNGFU_TIMEOUT": "soon"}, "KUNGFU_TIMEOUT: 'soon' is not a duration"),
        ({"KUNGFU_LINK_TIMEOUT": "0s"}, "KUNGFU_LINK_TIMEOUT .* above zero"),
        ({"KUNGFU_CONFIG_WAIT_RUNNER_TIMEOUT": "x"}, "KUNGFU_CONFIG_WAIT_RUNNER_TIMEOUT"),
        ({"KUNGFU_SHARED_MEMORY": "maybe"}, "KUNGFU_SHARED_MEMORY .* one of 1, true"),
        ({"KUNGFU_IP_FAMILY": "5"}, "KUNGFU_IP_FAMILY .* one of 4, 6"),
        ({"KUNGFU_CONFIG_LOG_LEVEL": "loud"}, "KUNGFU_CONFIG_LOG_LEVEL"),
        ({"KUNGFU_TLS_CERT": __file__}, "set KUNGFU_TLS_KEY and KUNGFU_TLS_CA too"),
        (
            {"KUNGFU_TLS_CERT": __file__, "KUNGFU_TLS_KEY": "/", "KUNGFU_TLS_CA": __file__},
            "KUNGFU_TLS_KEY is '/', which is not a readable file",
        ),
    ],
)
def test_errors_name_the_variable(environ, message):
    with pytest.raises(ConfigurationError, match=message):
        Settings.from_environ(environ)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_a_secret_is_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "secret").write_bytes(f"sé cret{ending}".encode(encoding))
    from_file = read_secret({"KUNGFU_JOB_SECRET_FILE": str(tmp_path / "secret")})
    assert from_file == read_secret({"KUNGFU_JOB_SECRET": "sé cret\n"}) == "sé cret".encode()


def test_secret_files_of_random_bytes_work_and_useless_ones_are_refused(tmp_path):
    path = tmp_path / "secret"
    environ = {"KUNGFU_JOB_SECRET_FILE": str(path)}
    assert read_secret({}) == b""
    assert read_secret(environ | {"KUNGFU_JOB_SECRET": "wins"}) == b"wins"
    with pytest.raises(ConfigurationError, match=r"KUNGFU_JOB_SECRET_FILE .* No such file"):
        read_secret(environ)
    for content, reason in [(b"\n", "is empty"), (b"x" * 5000, "over the limit")]:
        path.write_bytes(content)
        with pytest.raises(ConfigurationError, match=reason):
            read_secret(environ)
    path.write_bytes(b"\0\x80\n")
    assert read_secret(environ) == b"00800a"


def test_a_job_survives_the_environment_and_shows_no_secret():
    job = Job(2, 4, "::1", 10002, "an id", b"hush\xff", "redis://me:hush@127.0.0.1:1", 3, 0, 2)
    assert job.to_environ()["KUNGFU_SELF_SPEC"] == "[::1]:10002"
    assert discover_job(job.to_environ()) == job
    assert "hush" not in repr(job)
    bare = replace(job, rank=0, size=1, rendezvous=None, local_rank=None, local_size=None)
    assert discover_job(job.to_environ() | bare.to_environ()) == bare


def test_every_variable_in_the_source_is_documented():
    documented = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    layers = ["native", "transport", "collective", "cluster", "api", "cli", "bench"]
    used = {
        name
        for layer in layers
        for path in (ROOT / layer).rglob("*.py")
        for name in re.findall(r"""["'](KUNGFU_[A-Z_]*[A-Z])["']""", path.read_text())
    }
    assert "KUNGFU_TIMEOUT" in used
    assert sorted(name for name in used if f"`{name}`" not in documented) == []
