"""Redis and etcd as operators set them up: sharded, behind TLS and a login, or nearly full."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPSConnection
from ssl import create_default_context

import pytest
import redis
import trustme

from kungfu.cluster import StoreError
from kungfu.cluster.membership import HostOffer, JobPolicy, Offer, RecordStore, RecordWatcher
from kungfu.cluster.stores import open_store
from support.services import etcd_server, free_port, redis_server, wait_until


def connect(url, job_id="job"):
    return open_store(url, job_id=job_id, secret=b"secret", timeout=30)


def ask_etcd(url, path, tls=None, **request):
    address = url.partition("://")[2]
    with closing(HTTPSConnection(address, context=tls) if tls else HTTPConnection(address)) as http:
        http.request("POST", f"/v3/{path}", json.dumps(request))
        reply = json.load(http.getresponse())
    assert "header" in reply, reply
    return reply


def test_heartbeats_leave_no_history_in_etcd_and_a_run_of_dead_launchers_is_found(shared_server):
    url, names = shared_server("etcd"), [f"launcher{number:02}" for number in range(20)]
    offers = [Offer(name, [HostOffer(name, 1)], False) for name in names]

    def revision():
        return ask_etcd(url, "kv/range", key="AA==")["header"]["revision"]

    with connect(url, "beats") as store:
        (records := RecordStore(store)).open(JobPolicy(heartbeat_timeout=0.5), 0, offers[0])
        records.apply(*offers[1:])
        watcher = RecordWatcher(connect(url, "beats"), lambda *_: None, launcher=names[0])
        with closing(watcher):
            wait_until(lambda: records.read().launchers == names[:1], "the dead to be dropped")
            before, record = revision(), records.read()
            for _ in range(3):
                wait_until(lambda: records.await_heartbeat(record, names[:1]), "a heartbeat")
            assert revision() == before and len(ask_etcd(url, "lease/leases")["leases"]) < 5
        assert not records.await_heartbeat(record, names[1:2])


def test_etcd_with_tls_and_a_login(tmp_path):
    authority, tls = trustme.CA(), create_default_context()
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    authority.configure_trust(tls)
    certificate.configure_cert(tls)
    files = f"--cert-file={own}", f"--key-file={own}", f"--trusted-ca-file={trusted}"
    with etcd_server(tmp_path, *files, "--client-cert-auth", "--bcrypt-cost=4") as url:
        options = f"?cacert={trusted}&cert={own}&key={own}"
        connect(url + options).close()
        prefix = [base64.b64encode(key).decode() for key in (b"kungfu/", b"kungfu0")]
        for name in ("root", "trainer"):
            ask_etcd(url, "auth/user/add", tls, name=name, password="hunter@2")
            ask_etcd(url, "auth/role/add", tls, name=name)
            ask_etcd(url, "auth/user/grant", tls, user=name, role=name)
        rights = {"permType": "READWRITE", "key": prefix[0], "range_end": prefix[1]}
        ask_etcd(url, "auth/role/grant", tls, name="trainer", perm=rights)
        ask_etcd(url, "auth/enable", tls)
        with connect(url.replace("//", "//trainer:hunter%402@") + options) as store:
            assert store.compare_and_set("key", None, b"value")
            store._token = "expired.1"
            store.send_heartbeat("beat")
            assert store.get("key") == b"value" and store.read_heartbeats(["beat"]) != [None]
        for wrong, advice in [
            (url, r"Add \?cacert=FILE"),
            (url + options, "USER:PASSWORD@"),
            (url.replace("//", "//trainer:hunter3@") + options, "USER:PASSWORD@"),
        ]:
            with pytest.raises(StoreError, match=advice) as caught:
                connect(wrong)
            assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    ("server", "options", "advice"),
    [
        (etcd_server, ["--quota-backend-bytes=100000"], "etcdctl compact"),
        (redis_server, ["--maxmemory", "1"], "Raise its maxmemory"),
    ],
)
def test_a_full_server_says_how_to_make_room(tmp_path, server, options, advice):
    with server(tmp_path, *options) as url, connect(url) as store:
        with pytest.raises(StoreError, match=advice):
            store.set("key", bytes(400_000))


@pytest.mark.slow
def test_jobs_on_a_redis_cluster_follow_their_slot(tmp_path):
    with ExitStack() as stack:
        urls, buses = [], [free_port(), free_port()]
        for bus in buses:
            options = "--cluster-enabled", "yes", "--cluster-config-file", f"{bus}.conf"
            urls.append(
                stack.enter_context(redis_server(tmp_path, *options, "--cluster-port", bus))
            )
        nodes = [stack.enter_context(redis.Redis.from_url(url)).execute_command for url in urls]
        nodes[0]("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        nodes[1]("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        nodes[0]("CLUSTER", "MEET", "127.0.0.1", urls[1].rpartition(":")[2], buses[1])
        for node in nodes:
            wait_until(lambda node=node: b"state:ok" in node("CLUSTER", "INFO"), "the cluster")
        keys = [f"{{{number}}}" for number in range(20)]
        # The first id's slot is on the second node, and the other's on the first.
        with connect(urls[0], "a") as moved, connect(urls[1], "b") as other:
            slot, owner = nodes[0]("CLUSTER", "KEYSLOT", "a"), nodes[0]("CLUSTER", "MYID")
            assert moved.get_many(keys) == [None] * 20
            for node in nodes:
                node("CLUSTER", "SETSLOT", slot, "NODE", owner)
            for store in (moved, other):
                assert store.compare_and_set(keys[3], None, b"1")
                with ThreadPoolExecutor(1) as pool:
                    assert pool.submit(store.wait, dict.fromkeys(keys), 30).result() == {
                        "{3}": b"1"
                    }
        with pytest.raises(StoreError, match=r"only database 0|SELECT is not allowed"):
            connect(f"{urls[0]}/3")
