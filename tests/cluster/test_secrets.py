"""The default secret: how it is kept, and that everything that listens asks for it."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kungfu.cluster import ConfigurationError, StoreError
from kungfu.cluster.stores import REFUSED, RefusalMonitor, open_store
from kungfu.transport import HandshakeError, Router
from kungfu.transport.secret import default_secret
from support import require_program, require_root
from support.services import clean_environ, free_port, running, store_server
from support.sums import SUM, run_side_by_side

ADVICE = "copy ~/.config/kungfu/secret to each, or set KUNGFU_JOB_SECRET"


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """Changes this process's home folder, and returns the path of its secret."""
    for name in ("KUNGFU_JOB_SECRET", "KUNGFU_JOB_SECRET_FILE"):
        monkeypatch.setenv(name, "")

    def move_to(name):
        monkeypatch.setenv("HOME", str(tmp_path / name))
        return tmp_path / name / ".config/kungfu/secret"

    return move_to


def test_all_who_race_get_one_private_secret(move_to):
    for attempt in range(20):
        path = move_to(f"home{attempt}")
        with ThreadPoolExecutor(8) as pool:
            (secret,) = set(pool.map(lambda _: default_secret(), range(8)))
        assert len(secret) == 64 and path.read_bytes().strip() == secret
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
        assert os.listdir(path.parent) == ["secret"]


def test_a_secret_that_others_could_know_is_not_used(move_to, tmp_path, monkeypatch):
    def refused(reason):
        with pytest.raises(ConfigurationError, match=reason):
            Router()

    path = move_to("home")
    default_secret()
    path.chmod(0o640)
    refused(f"{path}: other users have access")
    path.chmod(0o600)
    path.write_text("\n")
    refused("is empty")
    path.unlink()
    os.mkfifo(path, 0o600)
    refused("not a regular file")
    (tmp_path / "file").touch()
    move_to("file")
    refused("none can be kept .* KUNGFU_JOB_SECRET")

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert default_secret() == (tmp_path / "config/kungfu/secret").read_bytes().strip()
    require_root()
    os.chown(tmp_path / "config/kungfu/secret", 12345, -1)
    refused("belongs to another user")


async def test_routers_and_stores_admit_only_their_user(move_to, monkeypatch):
    move_to("ours")
    async with Router() as ours, Router(secret=b"") as same:
        await same.ping(ours.address)
        with store_server("job", b"") as url:
            open_store(url, job_id="job", timeout=30).close()
            move_to("theirs")
            with pytest.raises(StoreError, match=ADVICE):
                open_store(url, job_id="job", secret=b"", timeout=30)
        async with Router() as outsider, Router(secret=b"insecure") as public:
            for router in (outsider, public):
                with pytest.raises(HandshakeError, match=ADVICE):
                    await router.ping(ours.address)
            monkeypatch.setenv("KUNGFU_JOB_SECRET", "insecure")
            async with Router() as anyone:
                await anyone.ping(public.address)


def test_a_store_forgets_a_refusal_before_a_later_job_meets_there(monkeypatch):
    monkeypatch.setattr(RefusalMonitor, "grace", 0.1)
    with store_server("job", b"ours") as url:
        with pytest.raises(StoreError):
            open_store(url, job_id="job", secret=b"theirs", timeout=30)
        with open_store(url, job_id="job", secret=b"ours", timeout=30) as store:
            assert store.wait({REFUSED: b"1"}, 30) == {REFUSED: None}


def by_hand(url, homes):
    place = {"KUNGFU_SIZE": len(homes), "KUNGFU_RENDEZVOUS": url, "KUNGFU_HOST": "127.0.0.1"}
    return [
        (SUM, place | {"KUNGFU_RANK": rank, "KUNGFU_JOB_ID": "job", "HOME": home})
        for rank, home in enumerate(homes)
    ]


def test_ranks_of_one_home_join_and_a_lone_one_needs_none(tmp_path):
    job = by_hand(f"tcp://127.0.0.1:{free_port()}", [tmp_path / "new"] * 3)
    *ranks, alone = run_side_by_side(*job, (SUM, {"HOME": tmp_path / "unused"}))
    assert ranks == [(0, f"{rank} 3 111\n") for rank in range(3)]
    assert alone == (0, "0 1 1\n") and os.listdir(tmp_path) == ["new"]


@pytest.mark.slow
def test_ranks_of_different_homes_all_fail_long_before_their_timeout(tmp_path):
    urls = f"tcp://127.0.0.1:{free_port()}", f"file://{tmp_path}/store"
    homes = [tmp_path / name for name in "aba"]
    for status, output in run_side_by_side(*(rank for url in urls for rank in by_hand(url, homes))):
        assert status == 1 and ADVICE in output
    written = [path.read_bytes() for path in (tmp_path / "store").rglob("key-*")]
    secret = (homes[0] / ".config/kungfu/secret").read_bytes().strip()
    assert written and not any(secret in value for value in written)


@pytest.mark.slow
def test_nobody_waits_for_a_rank_that_can_keep_no_secret(tmp_path):
    """The rank without a home starts last, since it looks for the others only briefly."""
    (tmp_path / "file").touch()
    late = [*SUM[:-1], f"import time; time.sleep(1); {SUM[-1]}"]
    homes = [tmp_path / "home", tmp_path / "file"]
    ranks = [
        (late if variables["HOME"].is_file() else SUM, variables)
        for order in (homes, homes[::-1])
        for _, variables in by_hand(f"tcp://127.0.0.1:{free_port()}", order)
    ]
    for (command, _), (status, output) in zip(ranks, run_side_by_side(*ranks), strict=True):
        assert status == 1 and ("none can be kept" if command is late else ADVICE) in output


@pytest.mark.slow
def test_an_outsider_does_not_disturb_a_job_that_has_formed(tmp_path):
    """Not even when its ranks meet again, and one is later than a first meeting would bear."""
    script = """
import sys, time, kungfu as kf
from kungfu.cluster.stores import RefusalMonitor
RefusalMonitor.grace = 0
kf.barrier()
kf.shutdown()
print("left", flush=True)
kf.rank() == 0 or sys.stdin.read()
kf.init()
"""
    url = f"file://{tmp_path}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                running([sys.executable, "-P", "-c", script], env=clean_environ(**env), **pipes)
            )
            for _, env in by_hand(url, [tmp_path / "ours"] * 2)
        ]
        assert [rank.stdout.readline() for rank in ranks] == ["left\n"] * 2
        for _ in range(2):  # The second leaves rank 0 time to notice the first.
            [(status, output)] = run_side_by_side(by_hand(url, [tmp_path / "theirs"] * 2)[1])
            assert status == 1 and ADVICE in output
        ranks[1].stdin.close()
        assert [rank.wait(60) for rank in ranks] == [0, 0]


@pytest.mark.slow
def test_ranks_that_meet_in_pytorchs_store_trust_it(tmp_path):
    script = f"""
import os
os.environ["HOME"] = {str(tmp_path)!r} + "/" + os.environ["RANK"]
import torch, torch.distributed as dist
{SUM[-1]}
dist.init_process_group("kungfu")
dist.all_reduce(x := torch.ones(1))
assert x == 2
"""
    store = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [require_program("torchrun"), "--nproc-per-node=2", *store, "--no-python"]
    [(status, output)] = run_side_by_side(([*torchrun, *SUM[:-1], script], {}))
    assert status == 0 and "0 2 11\n" in output and "1 2 11\n" in output, output
    assert not list(tmp_path.rglob("secret"))
