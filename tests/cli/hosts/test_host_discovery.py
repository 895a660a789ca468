import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kungfu.cli.hosts import DiscoveryError, discover_hosts
from kungfu.cluster.hosts import Host
from support.services import wait_until


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_output_is_read_like_a_hostfile(tmp_path):
    (tmp_path / "hosts").write_text("# now\r\na\r\nb:1\r\nc slots=2\r\nd, e:5\r\n", "utf-16")
    script = tmp_path / "my $script"
    script.write_text(f"#!/bin/sh\necho warming up >&2\ncat {tmp_path}/hosts\n")
    script.chmod(0o755)
    expected = [Host("a", 4), Host("b", 1), Host("c", 2), Host("d", 4), Host("e", 5)]
    assert await discover_hosts(str(script), 4, 60) == expected
    assert await discover_hosts("true", 1, 60) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo a; echo no credentials >&2; exit 3", "exited with status 3, saying: no credentials"),
        ("./missing.sh", "exited with status 127"),
        ("echo a; echo b:many", "output, line 2 ('b:many')"),
        ("yes", "is over 4 MiB"),
    ],
)
async def test_a_bad_run_gives_no_hosts(command, message):
    with pytest.raises(DiscoveryError) as caught:
        await discover_hosts(command, 1, 60)
    assert message in str(caught.value)


async def test_a_script_has_a_deadline_and_leaves_nothing_running(tmp_path):
    with pytest.raises(DiscoveryError, match=r"no answer in 0\.1s"):
        await discover_hosts("sleep 100", 1, 0.1)
    assert await discover_hosts(f"sleep 100 & echo $! >{tmp_path}/pid; echo a", 1, 60) == [
        Host("a")
    ]
    await asyncio.to_thread(
        wait_until, lambda: has_ended(int((tmp_path / "pid").read_text())), "it"
    )


def test_a_script_dies_with_its_launcher():
    source = (
        "import asyncio, sys; from kungfu.cli.hosts import discover_hosts\n"
        "asyncio.run(discover_hosts('sleep 100 & wait', 1, 100))"
    )
    with subprocess.Popen([sys.executable, "-c", source]) as launcher:

        def family():
            found = psutil.Process(launcher.pid).children(recursive=True)
            return found if any(each.name() == "sleep" for each in found) else None

        try:
            started = wait_until(family, "the script")
        finally:
            os.kill(launcher.pid, signal.SIGKILL)
    wait_until(lambda: all(has_ended(each.pid) for each in started), "the script's end")
