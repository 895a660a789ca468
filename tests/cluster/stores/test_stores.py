"""One conformance suite for every store, then what is particular to each."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kungfu.cluster import ConfigurationError, StoreError
from kungfu.cluster.stores import open_store
from support import services

shared_stores = pytest.mark.parametrize("place", ["file", "redis", "etcd", "torch"], indirect=True)


def test_values_come_back_exactly(place):
    keys = ["a", "a/b", "..", "", "sp ace\n*?", "ключ", "k" * 400, "k" * 401]
    values = [b"", b"\0\xff", b"?", b"1", b"x" * 16, b"\r\n", os.urandom(512 * 1024), b"last"]
    with place.open() as writer, place.open() as reader:
        assert reader.get_many(keys) == [None] * len(keys)
        for key, value in zip(keys, values, strict=True):
            writer.set(key, b"overwritten")
            writer.set(key, value)
        assert reader.get_many(keys) == values
        writer.delete("a")
        writer.delete("never set")
        assert reader.get_many(["a", "a/b"]) == [None, b"\0\xff"]
        assert reader.get_many([]) == []
        assert reader.get_many([*map(str, range(300)), ".."]) == [None] * 300 + [b"?"]


def test_bad_values_are_refused_and_change_nothing(place):
    with place.open() as store:
        store.set("key", b"kept")
        with pytest.raises(ValueError, match="over the limit"):
            store.set("key", bytes(512 * 1024 + 1))
        with pytest.raises(TypeError, match="bytes, not str"):
            store.compare_and_set("key", b"kept", "text")
        with pytest.raises(ValueError, match=r"over the limit of 524288 for a store. Split it"):
            store.compare_and_set("key", bytes(2 << 20), b"")
        for call in (store.get, store.delete, lambda key: store.wait({key: None}, 30)):
            with pytest.raises(ValueError, match=r"limit of 4096. Shorten it"):
                call("k" * 4097)
            with pytest.raises(TypeError, match="keys are text"):
                call(1)
        assert store.get("key") == b"kept"


def test_each_heartbeat_differs_from_the_last(place):
    with place.open() as store:
        seen = [store.read_heartbeats(["a", "b"])]
        for _ in range(3):
            store.send_heartbeat("a")
            seen.append(store.read_heartbeats(["a", "b"]))
        assert seen[0] == [None, None] and all(a and b is None for a, b in seen[1:])
        assert len({a for a, _ in seen}) > 2 and store.read_heartbeats(["a", "b"]) == seen[-1]


def test_compare_and_set_tells_absent_from_empty_and_winner_from_equal(place):
    with place.open() as store:
        for expected, value, wins, after in [
            (b"", b"1", False, None),
            (b"1", b"1", False, None),
            (None, b"", True, b""),
            (None, b"1", False, b""),
            (b"", b"1", True, b"1"),
            (b"", b"1", False, b"1"),
            (b"1", b"1", True, b"1"),
        ]:
            assert store.compare_and_set("key", expected, value) is wins
            assert store.get("key") == after
        store.delete("key")
        assert store.compare_and_set("key", None, b"again")


def test_compare_and_set_loses_no_update(place):
    def count(store):
        won = []
        while len(won) < 10:
            before = store.get("count")
            after = int(before or 0) + 1
            if store.compare_and_set("count", before, b"%d" % after):
                won.append(after)
        return won

    with place.open() as one, place.open() as other, ThreadPoolExecutor(4) as pool:
        won = [n for numbers in pool.map(count, [one, one, other, other]) for n in numbers]
    assert sorted(won) == list(range(1, 41))


def test_wait_returns_what_changed_or_nothing_at_the_deadline(place):
    with place.open() as store, ThreadPoolExecutor(1) as pool:
        store.set("a", b"1")
        assert store.wait({"a": None, "b": None}, 30) == {"a": b"1"}
        start = time.monotonic()
        assert store.wait({"a": b"1", "b": None}, 0.3) == {}
        assert time.monotonic() - start >= 0.3
        # The writer shares the waiter's store, which must not shut it out.
        for write, change in [
            (lambda: store.set("b", b""), {"b": b""}),
            (lambda: store.delete("a"), {"a": None}),
        ]:
            waiting = pool.submit(store.wait, {"a": b"1", "b": store.get("b")}, 30)
            time.sleep(0.05)
            write()
            assert waiting.result() == change
        waiting = pool.submit(store.wait, {"never": None}, 100)
        store.close()
        assert waiting.exception(30)


@shared_stores
def test_jobs_do_not_see_each_other(place):
    with place.open() as store, place.open(job_id=f"{place.job_id}/a") as other:
        store.set("a/b", b"mine")
        assert other.get_many(["a/b", "b"]) == [None, None]


@pytest.mark.parametrize("kind", ["tcp", "redis", "etcd", "torch"])
def test_opening_waits_for_a_late_server_and_then_gives_up(kind, tmp_path):
    port = services.free_port()
    url = f"{kind}://127.0.0.1:{port}"
    with pytest.raises(StoreError, match=rf"Cannot reach .*{port}.*refused.*after 0.1 s"):
        open_store(url, job_id="job", secret=b"", timeout=0.1)
    server = {
        "tcp": services.store_server("job", b"", port=port),
        "redis": services.redis_server(tmp_path, port=port),
        "etcd": services.etcd_server(tmp_path, port=port),
        "torch": services.torch_server(port),
    }[kind]
    with ThreadPoolExecutor(1) as pool, ExitStack() as serving:
        opening = pool.submit(open_store, url, job_id="job", secret=b"", timeout=30)
        time.sleep(0.1)
        serving.enter_context(server)
        with opening.result() as store:
            assert store.compare_and_set("key", None, b"value")
            serving.close()
            with pytest.raises(StoreError, match=str(port)):
                store.get("key")


@pytest.mark.parametrize("kind", ["tcp", "redis", "etcd"])
def test_a_silent_server_does_not_hang_the_client(kind):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{kind}://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(StoreError, match=r"(?i)time"):
            open_store(url, job_id="job", secret=b"", timeout=0.1)


@pytest.mark.parametrize(("kind", "actual"), [("tcp", "etcd"), ("redis", "etcd"), ("etcd", "tcp")])
def test_the_wrong_kind_of_server_is_a_store_error(kind, actual, shared_server):
    with services.store_server("job", b"") as ours:
        url = (ours if actual == "tcp" else shared_server(actual)).replace(actual, kind)
        with pytest.raises(StoreError, match=url):
            open_store(url, job_id="job", secret=b"", timeout=0.1)


def test_a_redis_password_works_and_stays_out_of_errors(tmp_path):
    with services.redis_server(tmp_path, "--requirepass", "hunter@2") as url:
        address = url.removeprefix("redis://")
        options = {"job_id": "job", "secret": b"", "timeout": 30}
        with open_store(f"redis://:hunter%402@{address}/3", **options) as store:
            assert store.compare_and_set("key", None, b"value")
        for wrong in (url, f"redis://:hunter3@{address}"):
            with pytest.raises(StoreError, match="refused the login") as caught:
                open_store(wrong, **options)
            assert "hunter" not in str(caught.value)


def test_a_file_in_place_of_the_folder_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(StoreError, match="must be a folder"):
        open_store(f"file://{tmp_path}/notes", job_id="job", secret=b"", timeout=30)
    assert (tmp_path / "notes").read_text() == "precious"


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("127.0.0.1:4000", "must look like tcp://HOST:PORT"),
        ("http://127.0.0.1", "must look like"),
        ("tcp://", "must look like"),
        ("tcp://:4000", "needs a host"),
        ("tcp://127.0.0.1:0", "port from 1"),
        ("tcp://127.0.0.1:70000", "port from 1"),
        ("tcp://::1:4000", "in brackets"),
        ("etcd://127.0.0.1:2379/prefix", "only a host and a port"),
        ("etcd://127.0.0.1?cacert=a", "only for TLS"),
        ("etcds://127.0.0.1:1?ca=a", "only cacert, cert and key"),
        ("etcds://127.0.0.1:1?cacert=/absent", "name PEM files"),
        ("redis://127.0.0.1:1?colour=red", "is wrong"),
        ("file://relative/folder", "three slashes"),
        ("redis://:hunter2@127.0.0.1:x", r"'redis://\*\*\*@127.0.0.1:x' needs a host"),
    ],
)
def test_bad_urls_say_what_to_write(url, reason):
    with pytest.raises(ConfigurationError, match=reason):
        open_store(url, job_id="job", secret=b"", timeout=30)
