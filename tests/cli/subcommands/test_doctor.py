"""kungfu-ctl doctor."""

import re
import sys
from importlib import metadata

import pytest

from kungfu.native import selected_instructions
from support.sshd import running_sshd, two_machines


def doctor(launcher, *flags, **options):
    return launcher.start("doctor", *flags, command="kungfu-ctl", **options)


def test_healthy_hosts(launcher, sshd):
    out = doctor(launcher, "-H 127.0.0.1:4,127.0.0.2:4:pet-name", sshd.flags).wait().out
    for line in [
        rf"instructions +{selected_instructions()}",
        "shared memory +available",
        rf"PyTorch +{re.escape(metadata.version('torch'))}",
        r"CUDA +\S",
        r"round trip +[\d.]+ ms to 127",
        r"bandwidth +to 127\S+ [\d.]+ Gbit/s",
    ]:
        assert len(re.findall(rf"^  ok +{line}", out, re.MULTILINE)) == 2, out
    assert "FAIL" not in out and out.endswith("Every check passed.\n")


def test_each_fault_of_a_host_comes_with_its_fix(launcher, tmp_path):
    older = tmp_path / "older/kungfu_collective-0.0.1.dist-info"
    older.mkdir(parents=True)
    (older / "METADATA").write_text("Name: kungfu-collective\nVersion: 0.0.1\n")
    env = {"KUNGFU_SHARED_MEMORY": "0", "KUNGFU_CUDA_RUNTIME": "/missing.so"}
    done = doctor(launcher, f"-x PYTHONPATH={older.parent}", env=env).wait(1)
    failures = dict(re.findall(r"FAIL  (.{13}).*\n +(.*)", done.out))
    assert [name.strip() for name in failures] == ["version", "shared memory", "CUDA"]
    fixes = ["Install the same", "Unset KUNGFU_SHARED_MEMORY", "Set it to the path"]
    assert all(fix in said for fix, said in zip(fixes, failures.values(), strict=True))
    assert "3 checks failed" in done.err

    (bare := tmp_path / "bare-python").write_text(f'#!/bin/sh\nexec {sys.executable} -IS "$@"\n')
    bare.chmod(0o755)
    out = doctor(launcher, f"-python {bare}").wait(1).out
    assert "No module named 'kungfu'" in out and "Install KungFu" in out
    assert "Leave out -job-id" in doctor(launcher, "-job-id x").wait(2).err


@pytest.mark.slow
def test_hosts_that_ssh_reaches_but_that_cannot_reach_each_other(launcher):
    with (
        two_machines() as (near, far),
        running_sshd(launcher.folder, [far.address], far.enter) as sshd,
    ):
        far.ip("address", "add", "10.78.0.2/32", "dev", "lo")
        hosts = f"-H {near.address},10.78.0.2:1:{far.address}"
        out = doctor(launcher, hosts, sshd.flags, enter=near.enter).wait(1).out
    assert re.search(r"FAIL  link +to 10.78.0.2: .*unreachable.*\n.*-network-interfaces", out), out
