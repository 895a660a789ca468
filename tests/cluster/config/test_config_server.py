"""The config server, as a command and embedded, and the client of its URLs."""

import asyncio
import http.client
import os
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
import trustme

from kungfu.cluster import ConfigurationError
from kungfu.cluster.config import (
    MAX_CONFIG_BYTES,
    ClusterConfig,
    ConfigServer,
    ConfigServerError,
    ConfigSource,
    Endpoint,
)
from kungfu.cluster.network.http import HttpServer
from kungfu.transport.secret import default_secret
from support.config_server import COMMAND, config_server

ONE = ClusterConfig((Endpoint("127.0.0.1", 38080),), (Endpoint("127.0.0.1", 10000),))
TWO = ClusterConfig(ONE.runners, (*ONE.workers, Endpoint("127.0.0.1", 10001)))


def ask(url, method="GET", body=None, path=None, headers=None):
    if headers is None:
        headers = {"Authorization": b"Bearer " + default_secret()}
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request(method, path or parts.path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_the_command_serves_every_route(tmp_path):
    (tmp_path / "c.json").write_bytes(ONE.to_json())
    flags = ["-init", tmp_path / "c.json", "-endpoint=/job/a"]
    with config_server(*flags) as (url, process):
        port = urlsplit(url).port
        assert url == f"http://127.0.0.1:{port}/job/a"
        with socket.socket() as beside:
            beside.bind(("127.0.0.2", port))  # Free, so the server took no other address.
        assert ask(url) == (200, ONE.to_json())
        assert ask(url, "HEAD") == (200, b"")
        assert ask(url, path="/config")[0] == 404
        assert ask(url, "PATCH")[0] == 405

        status, reason = ask(url, "PUT", TWO.to_json().replace(b"10001", b"10000"))
        assert status == 400 and b"127.0.0.1:10000 is listed 2 times" in reason
        assert ask(url, "PUT", bytes(MAX_CONFIG_BYTES + 1))[0] == 413
        assert ask(url, "PUT", iter([bytes(1 << 20)] * 5))[0] == 413
        assert ask(url) == (200, ONE.to_json())

        assert ask(url, "PUT", iter([TWO.to_json()[:9], TWO.to_json()[9:]]))[0] == 200
        assert ask(url) == (200, TWO.to_json())
        for method in ("POST", "DELETE"):
            assert ask(url, "PUT", ClusterConfig(ONE.runners, ()).to_json())[0] == 200
            assert ask(url, "PUT", ONE.to_json())[0] == 403
            assert ask(url, method)[0] == 200
            assert ask(url)[0] == 404

        taken = subprocess.run([*COMMAND, "-port", str(port)], capture_output=True, timeout=60)
        assert taken.returncode == 1 and b"Address already in use. Choose" in taken.stderr
        assert ask(url, path="/stop")[0] == 200
        assert process.wait(30) == 0


def test_the_command_ends_by_ttl():
    with config_server("-ttl", "10ms") as (_, process):
        assert process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["-init", "missing.json"], "cannot read 'missing.json'"),
        (["-init", __file__], "not JSON"),
        (["-endpoint", "/stop"], "other than /stop"),
        (["-secret-file", os.devnull], "is empty"),
        (["c.json"], "write -init FILE"),
    ],
)
def test_a_bad_flag_starts_nothing(flags, reason, capfd):
    from kungfu.cli.config_server import main

    assert main(["-port", "0", "-ttl", "1ms", *flags]) == 2
    assert reason in capfd.readouterr().err


def test_writes_need_the_secret_even_on_loopback(tmp_path):
    with config_server(env={"HOME": str(tmp_path)}) as (url, process):
        secret = (tmp_path / ".config/kungfu/secret").read_bytes().strip()
        ConfigSource(url, secret=secret).write(ONE)
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
            for method in ("PUT", "POST", "DELETE"):
                assert ask(url, method, TWO.to_json(), headers=headers)[0] == 401
            assert ask(url, path="/stop", headers=headers)[0] == 401
        with pytest.raises(ConfigServerError, match=r"HTTP 401.*KUNGFU_JOB_SECRET"):
            ConfigSource(url).write(TWO)
        assert ConfigSource(url).read() == ONE
        assert ask(url, path="/stop", headers={"Authorization": b"Bearer " + secret})[0] == 200
        assert process.wait(30) == 0
    with config_server(env={"KUNGFU_JOB_SECRET": "insecure"}) as (url, _):
        assert ask(url, "PUT", TWO.to_json(), headers={})[0] == 200


def test_another_kind_of_server_is_not_offered_the_secret():
    with one_answer([OK, b"\r\n"]) as (url, heard):
        ConfigSource(url).check_secret()
    assert b"Authorization" not in heard[0]


@pytest.fixture
async def server():
    changes = []
    server = ConfigServer(port=0, on_change=changes.append)
    server.changes = changes
    await server.start()
    yield server
    await server.close()


async def test_an_embedded_server_tells_its_owner_and_ignores_proxies(server, monkeypatch):
    with socket.socket() as refuses:
        refuses.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refuses.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        source = ConfigSource(server.url)
        assert await asyncio.to_thread(source.read) is None
        await asyncio.to_thread(source.write, TWO)
        assert await asyncio.to_thread(source.read) == TWO == server.config
    assert server.changes == [TWO]
    assert (await asyncio.to_thread(ask, server.url, path="/stop"))[0] == 404


async def test_slow_and_broken_clients_delay_nobody_and_change_nothing(server, monkeypatch):
    monkeypatch.setattr(HttpServer, "most_anonymous_clients", 8)
    monkeypatch.setattr(HttpServer, "client_timeout", 1000)
    server.config = ONE
    head = b"PUT /config HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n"
    head += b"Authorization: Bearer %s\r\n" % default_secret()
    with ExitStack() as stack:

        async def begin(data):
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            stack.callback(writer.close)
            writer.write(data)
            return reader

        for data in [b"", head, head + b"\r\n" + TWO.to_json()] * 6:
            await begin(data)
        assert await asyncio.to_thread(ask, server.url) == (200, ONE.to_json())
        for data, status in [
            (b"\x16\x03\x01", b"400"),
            (head + b"X: " + b"x" * 100_000, b"431"),
            (head + b"Expect: 100-continue\r\n\r\n", b"100"),
            (head.replace(b"999", b"9" * 15, 1) + b"\r\n", b"413"),
        ]:
            assert (await (await begin(data)).readline()).split()[1] == status
        monkeypatch.setattr(HttpServer, "client_timeout", 0.05)
        assert await (await begin(b"")).read() == b""
    assert server.changes == []


@contextmanager
def one_answer(chunks, context=None, pause=0):
    """A server that records one request, and sends `chunks` until the client leaves."""
    heard, done = [], threading.Event()

    def serve():
        with suppress(OSError), ExitStack() as stack:
            connection = stack.enter_context(listener.accept()[0])
            if context:
                connection = stack.enter_context(context.wrap_socket(connection, server_side=True))
            heard.append(connection.recv(1 << 16))
            for chunk in chunks:
                connection.sendall(chunk)
                done.wait(pause)
            connection.shutdown(socket.SHUT_WR)
            done.wait(30)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"http{'s' if context else ''}://127.0.0.1:{listener.getsockname()[1]}/c", heard
        done.set()
        thread.join(30)


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([b"SSH-2.0\r\n"], "SSH-2.0"),
        ([b"HTTP/1.1 500 Oops\r\n\r\n\x1b[2Jbroken"], r"HTTP 500. \[2Jbroken"),
        ([b"HTTP/1.1 302 Found\r\nLocation: /other\r\n\r\n"], "Give the final URL"),
        ([OK, b"Content-Length: 500\r\n\r\n{"], "cut short"),
        ([OK, b"\r\n<html>"], "/c: The config is not JSON"),
        ([OK, b"\r\n", *[bytes(1 << 20)] * 6], "limit of 4 MiB"),
    ],
)
def test_a_wrong_answer_is_an_error_that_says_why(chunks, reason):
    with one_answer(chunks) as (url, _):
        with pytest.raises((ConfigServerError, ConfigurationError), match=reason):
            ConfigSource(url, timeout=30).read()


def test_a_trickle_does_not_outlast_the_deadline():
    with one_answer([OK, *[b"x"] * 20_000], pause=0.01) as (url, _):
        with pytest.raises(ConfigServerError, match=r"no answer within 0\.2 s"):
            ConfigSource(url, timeout=0.2).read()


def test_a_write_does_not_disclose_the_secret():
    with one_answer([OK, b"\r\n"]) as (url, heard):
        ConfigSource(url, secret=b"s3cret").write(ONE)
    assert b"Authorization: Bearer " in heard[0] and b"s3cret" not in heard[0]


def test_https_checks_the_certificate(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with one_answer([], context) as (url, _):
        with pytest.raises(ConfigServerError, match="certificate verify failed"):
            ConfigSource(url).read()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with one_answer([OK, b"\r\n", ONE.to_json()], context) as (url, _):
        assert ConfigSource(url).read() == ONE


def test_a_file_is_read_through_its_link_and_a_pipe_is_refused(tmp_path):
    target, link = tmp_path / "target", tmp_path / "my cluster.json"
    link.symlink_to(target)
    source = ConfigSource(link.as_uri())
    assert source.read() is None
    target.write_bytes(TWO.to_json())
    assert source.read() == ConfigSource(f"file://{link}").read() == TWO
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigServerError, match="not a regular file"):
        ConfigSource(f"file://{tmp_path}/pipe").read()


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:9100/config", "file://c.json", "http://:1", "http://u:hunter2@localhost"]
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(ConfigurationError, match="The config URL") as caught:
        ConfigSource(url)
    assert "hunter2" not in str(caught.value)
