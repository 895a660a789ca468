"""Elastic jobs that follow KungFu's cluster config: in a server, built in, and in a file."""

import http.client
import ipaddress
import json
import os
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from kungfu.cli import ctl
from kungfu.transport.secret import default_secret
from support.config_server import config_server
from support.services import is_listening

RELOADING = """
    import os, time
    import kungfu.python as kf
    progress = kf.init_progress()
    print("from", progress, "size", kf.current_cluster_size(), os.environ["KUNGFU_ELASTIC_MODE"])
    while not kf.change_cluster(progress + 7)[0]:
        time.sleep(0.03)
"""


@pytest.fixture
def hosts():
    """Addresses of this test's own, since -w takes fixed ports."""
    second, third = os.urandom(2)
    return [f"127.{second % 200 + 1}.{third}.{last}" for last in (1, 2)]


def config(*workers):
    def entry(host, port):
        return {"IPv4": int(ipaddress.IPv4Address(host)), "Port": port}

    runners = [entry(host, 38080) for host in dict(workers)]
    return json.dumps({"Runners": runners, "Workers": [entry(*worker) for worker in workers]})


def request(url, body=None):
    parts = urlsplit(url)
    headers = {"Authorization": b"Bearer " + default_secret()}
    with closing(http.client.HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request("PUT" if body else "GET", parts.path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def lists(url, *workers):
    return json.loads(request(url)[1])["Workers"] == json.loads(config(*workers))["Workers"]


def test_launchers_follow_a_config_server(launcher, hosts, port):
    a, b = hosts
    with config_server() as (url, _):

        def start(host, more=""):
            flags = f"-w -np 1 -H {a}:2,{b}:2 -port {port} -config-server {url} -self {host}"
            return launcher.train(flags, more)

        first = start(a, "-logdir logs")
        assert first.entered(0, [0])["environ"]["KUNGFU_CONFIG_SERVER"] == url
        request(url, config((b, 10005), (a, 10000)))
        first.wait_for(f"workers on {b} wait for a launcher there")
        second = start(b, "-init-version -1")
        newcomer = second.entered(1, [0, 1])
        assert newcomer["environ"]["KUNGFU_SELF_SPEC"] == f"{b}:10005" and newcomer["step"] > 0

        # Without -k, a launcher ends with its last worker.
        assert ctl.main(["resize", "1", "-pid", str(second.process.pid)]) == 0
        assert [end["final_rank"] for end in second.wait().reports("final_rank")] == [-1]
        launcher.wait_until(lambda: lists(url, (a, 10000)))

        kept = start(b, "-k")
        request(url, config((b, 10005), (a, 10000)))
        kept.entered(2, [0, 2])
        request(url, config((a, 10000)))
        launcher.wait_until(lambda: kept.reports("final_rank"))
        request(url, config((b, 10005)))
        assert kept.entered(3, [3])["step"] > newcomer["step"]
        request(url, config())
        first.wait()
        kept.wait()
    assert os.listdir(launcher.folder / "logs") == [f"{a}.10000@0.stdout.log"]


def test_the_built_in_server_refuses_what_the_job_cannot_do(launcher, hosts, port):
    host, url = hosts[0], f"http://127.0.0.1:{port}/config"
    flags = f"-q -w -max-np 2 -H {host}:3 -init-version -1 -builtin-config-port {port}"
    job = launcher.start(flags, "-elastic-mode reload", script=RELOADING)
    job.wait_for("waiting for a config")
    three = [(host, 10000 + slot) for slot in range(3)]
    status, reason = request(url, config(*three))
    assert status == 400 and "started for 1 to 2" in reason
    assert request(url)[0] == 404
    assert request(url, config(*three[:2]))[0] == 200
    job.wait_for("from 0 size 2", 2)
    assert ctl.main(["resize", "1", "-pid", str(job.process.pid), "-wait", "60"]) == 0
    job.wait_for("from 7 size 1")
    assert lists(url, three[0])
    request(url, config())
    assert job.wait().lines == [*["from 0 size 2 reload"] * 2, "from 7 size 1 reload"]
    assert not is_listening(port)


def test_a_config_file_with_host_names_and_the_debug_port(launcher, hosts, port):
    host, path = hosts[0], launcher.folder / "cluster.json"
    flags = f"-w -H node1:2 -init-version 5 -config-server file://{path} -debug-port {port}"
    job = launcher.train(flags, env=launcher.mock_names({"node1": [host]}))
    job.entered(0, [0])
    path.write_text('{"Workers": [}')
    job.wait_for("The config is not JSON")
    path.write_text(config((host, 10000), (host, 10001)), encoding="utf-16")
    job.entered(1, [0, 1])
    job.wait_for("version 6 has 2 workers")
    stages = json.loads(request(f"http://127.0.0.1:{port}/")[1])
    assert {name: len(s["Cluster"]["Workers"]) for name, s in stages.items()} == {"5": 1, "6": 2}
    launcher.finish_training(job)
