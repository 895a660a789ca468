"""Launching over a real sshd. A host is made remote by giving it a name that only ssh knows."""

import ast
import os
import sys
import time

import psutil
import pytest

from kungfu.cli.agent import agent_source
from support.namespaces import bridged_hosts
from support.sshd import running_sshd

HOSTS = "-np 2 -H 127.0.0.1,pet-name"
ARGUMENTS = [
    *("two  spaces", "", '{"a": [1, "b"]}', "it's", '"quoted"', "$HOME", "*", ":", "-np", "9"),
    *("new\nline", "`id`; exit", "back\\slash!", "caf\u00e9", os.fsdecode(b"\xff")),
]
SHOW = """
    import json, os, sys
    from kungfu.cluster.environment import Settings, discover_job
    from kungfu.cluster.rendezvous import Rendezvous
    job = discover_job(os.environ)
    rendezvous = Rendezvous(job, Settings())
    peers = rendezvous.exchange(f"{job.host}:1")
    rendezvous.close()
    print(json.dumps({
        "rank": job.rank, "argv": sys.argv[1:], "cwd": os.getcwd(), "peers": peers, **os.environ
    }))
"""


@pytest.fixture
def fake_shell(launcher):
    """A remote shell that runs the command here like sshd would."""
    path = launcher.folder / "fake-shell"
    path.write_text('#!/bin/sh\nshift\ncd /\nexec env -i PATH=/usr/bin:/bin sh -c "$*"\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("real", [True, False], ids=["sshd", "other-shell"])
def test_remote_workers_get_exactly_what_was_typed(launcher, request, fake_shell, real):
    folder = launcher.folder / "it's a $folder"
    folder.mkdir()
    flags = (
        [HOSTS, request.getfixturevalue("sshd").flags]
        if real
        else [f"-np 2 -H 127.0.0.1,127.0.0.2:1:far -rsh {fake_shell}"]
    )
    environment = {
        **launcher.mock_names({}),
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "FORWARDED": "a  b\n$c",
        "PRIVATE": "here only",
        "KUNGFU_TIMEOUT": "7m",
        "HF_HOME": "/models",
        "NVIDIA_VISIBLE_DEVICES": "3",
    }
    job = launcher.start(
        *flags,
        "-encrypt" + " -forward-env" * (not real),
        ["-x", "FORWARDED", "-x", "GIVEN=x 'y' z", "python", launcher.script(SHOW)[1], *ARGUMENTS],
        cwd=folder,
        env=environment,
    ).wait()
    local, remote = job.objects
    for worker in (local, remote):
        assert worker["argv"] == ARGUMENTS
        assert worker["cwd"] == str(folder)
        assert (worker["FORWARDED"], worker["GIVEN"]) == ("a  b\n$c", "x 'y' z")
        assert (worker["KUNGFU_TIMEOUT"], worker["KUNGFU_ENCRYPT"]) == ("7m", "true")
        assert worker["peers"] == ["127.0.0.1:1", "127.0.0.2:1"]
    assert {"PRIVATE", "HF_HOME", "NVIDIA_VISIBLE_DEVICES"} <= local.keys()
    assert "NVIDIA_VISIBLE_DEVICES" not in remote and remote.get("HOME") != local["HOME"]
    assert ("PRIVATE" in remote) == ("HF_HOME" in remote) == (not real)
    assert ("SSH_CONNECTION" in remote) == real
    warning = "[W] these variables differ between this machine and pet-name: HF_HOME. Add "
    assert job.err == f"{warning}-forward-env, or set them for all workers with -x\n" * real
    assert "Welcome" not in job.out


def test_the_agent_is_sent_as_python_3_8():
    program = ast.parse(agent_source(True).partition(b"\n")[2], feature_version=(3, 8))
    modules = dict(ast.literal_eval(next(n for n in program.body if isinstance(n, ast.For)).iter))
    for source in modules.values():
        for node in ast.walk(ast.parse(source, feature_version=(3, 8))):
            if isinstance(node, ast.ImportFrom) and node.module not in modules:
                assert node.module.partition(".")[0] in sys.stdlib_module_names


def test_the_secret_is_on_no_command_line_and_in_no_log(launcher, sshd):
    program = 'echo "$KUNGFU_JOB_SECRET" > secret$RANK; echo up; sleep 100'
    job = launcher.start(
        HOSTS,
        sshd.flags,
        "-logdir logs -logfile run.log -log-level debug",
        ["sh", "-c", program],
        env={**launcher.mock_names({}), "KUNGFU_JOB_SECRET": "hunter2"},
    ).wait_for("] up", 2)
    (secret,) = {(launcher.folder / f"secret{rank}").read_text().strip() for rank in range(2)}
    processes = [
        p for pid in (job.process.pid, sshd.pid) for p in psutil.Process(pid).children(True)
    ]
    seen = [" ".join(process.cmdline()) for process in processes]
    assert any(line.startswith("ssh ") for line in seen)
    listening = [
        connection.laddr.ip
        for process in [psutil.Process(job.process.pid), *processes]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] * 2
    job.process.terminate()
    seen += [job.wait(1).out, job.err, (sshd.folder / "sshd.log").read_text()]
    seen += [path.read_text() for path in (launcher.folder / "logs").iterdir()]
    assert len(secret) == 64
    assert not any(secret in text or "hunter2" in text for text in seen)


def test_strangers_at_the_relayed_store_do_not_disturb_a_member(launcher, sshd):
    script = """
        import os, socket
        from kungfu.cluster import open_store
        from kungfu.cluster.environment import discover_job
        job = discover_job(os.environ)
        address = "127.0.0.1", int(job.rendezvous.rpartition(":")[2])
        silent = [socket.create_connection(address) for _ in range(20)]
        socket.create_connection(address).close()
        for junk in (b"GET / HTTP/1.1\\r\\n\\r\\n" * 4, b"\\xff" * 64, b"\\xff" * 2**20):
            with socket.create_connection(address, 30) as stranger:
                try:
                    stranger.sendall(junk)
                    assert stranger.recv(100) == b""
                except ConnectionError:
                    pass
        with open_store(job.rendezvous, job_id=job.job_id, secret=job.secret, timeout=30) as store:
            value = os.urandom(500_000)
            store.set("large", value)
            print(all(found == value for found in store.get_many(["large"] * 2)))
    """
    job = launcher.start("-H 127.0.0.2", sshd.flags, script=script, command="kungfu-rrun").wait()
    assert (job.lines, job.err) == (["True"], "")


def test_a_remote_failure_ends_the_job(launcher, sshd):
    program = ["sh", "-c", '[ "$RANK" = 1 ] && { echo oops >&2; exit 255; }; sleep 100']
    job = launcher.start(HOSTS, sshd.flags, program, env=launcher.mock_names({})).wait(255)
    assert job.err == "[pet-name.1::stderr] oops\n[E] rank 1 on pet-name exited with status 255\n"


def test_a_host_that_cannot_start_stops_all_before_any_work(launcher, sshd, fake_shell):
    names = launcher.mock_names({})
    wrong_key = [*sshd.flags, "-i", f"{sshd.folder}/host_key"]
    (noisy := launcher.folder / "noisy-shell").write_text(
        "#!/bin/sh\nprintf '\\0kungfu-agent\\0You have new mail.'\nexec sleep 100\n"
    )
    noisy.chmod(0o755)
    jobs = {
        "is garbled": launcher.start(HOSTS, f"-rsh {noisy} touch started", env=names),
        "Permission denied": launcher.start(HOSTS, wrong_key, "touch started", env=names),
        "cannot run no-ssh": launcher.start(HOSTS, "-rsh no-ssh touch started", env=names),
        "List it as ADDRESS:SLOTS:pet-name": launcher.start(
            HOSTS, f"-rsh {fake_shell} touch started", env=names
        ),
    }
    for message, job in jobs.items():
        assert message in job.wait(1).err and "pet-name" in job.err
    assert "-self" in jobs["Permission denied"].err
    assert not (launcher.folder / "started").exists()


def test_rrun_logs_in_to_every_host(launcher, sshd):
    (launcher.folder / "hosts").write_text("127.0.0.4 public_addr=127.0.0.2\n127.0.0.3 slots=2\n")
    job = launcher.start(
        "-np 3 -hostfile hosts -nic lo", sshd.flags, script=SHOW, command="kungfu-rrun"
    ).wait()
    servers = [worker["SSH_CONNECTION"].split()[2] for worker in job.objects]
    assert servers == ["127.0.0.2", "127.0.0.3", "127.0.0.3"]
    assert job.objects[0]["peers"] == ["127.0.0.4:1", "127.0.0.3:1", "127.0.0.3:1"]


def test_distribute_runs_once_on_each_host_to_the_end(launcher, sshd):
    program = 'set -- $SSH_CONNECTION; [ $3 = 127.0.0.2 ] && exit 4; sleep 2.5; echo "$3 $A"'
    job = launcher.start(
        "-q -H 127.0.0.9:8:127.0.0.2,127.0.0.3:8 -logdir . -x A=b",
        sshd.flags,
        ["sh", "-c", program],
        command="kungfu-distribute",
    ).wait(4)
    assert job.out == "[127.0.0.3::stdout] 127.0.0.3 b\n"
    assert job.err == "[E] on 127.0.0.2, the program exited with status 4\n"
    assert (launcher.folder / "127.0.0.3.stdout.log").read_text() == "127.0.0.3 b\n"


@pytest.mark.slow
def test_another_machine_and_then_a_short_outage_and_a_lasting_one(launcher):
    with (
        bridged_hosts(2) as (near, far),
        running_sshd(launcher.folder, [far.address], far.prefix) as sshd,
    ):
        flags = [f"-np 2 -H localhost,{far.address}", sshd.flags]
        job = launcher.start(*flags, script=SHOW, enter=near.prefix).wait()
        assert job.objects[1]["peers"] == [f"{near.address}:1", f"{far.address}:1"]

        def heard():
            return sum(x.received for x in near.connections() if x.remote.startswith(far.address))

        impatient = {"KUNGFU_LINK_TIMEOUT": "3s"}
        job = launcher.start(*flags, script=launcher.family, enter=near.prefix, env=impatient)
        job.record_family(2)
        logins = psutil.Process(sshd.pid).children()
        try:
            # TCP's next attempt then comes after 3 s.
            far.go_dark()
            time.sleep(2.2)
            far.come_back()
            before = heard()
            launcher.wait_until(lambda: heard() > before or job.err)
            assert near.retransmissions and not job.err
            far.go_dark()
            assert f"lost {far.address} (rank 1): no answer for 7s" in job.wait(1).err
            launcher.wait_until(lambda: not job.survivors(), 20)
        finally:
            for login in logins:  # They would wait for the link for many minutes.
                login.kill()
