"""Prometheus metrics, read by Prometheus's own parser."""

import asyncio
import gc
import os
import queue
import socket
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kungfu as kf
from kungfu.native.journal_file import JOURNAL_NAME, JournalFile
from kungfu.transport import Router
from support.disturbing import launch as launch_elastic
from support.disturbing import resize
from support.jobs import launch
from support.services import free_port, wait_until

ON = {"KUNGFU_CONFIG_ENABLE_MONITORING": "true", "KUNGFU_CONFIG_MONITORING_PERIOD": "50ms"}
MEBIBYTE = 1 << 20


def scrape(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def own_url():
    """Where this rank serves its metrics, as its journal tells `kungfu-ctl`."""
    paths = Path("/proc/self/fd").iterdir()
    journal = next(path for path in paths if path.exists() and JOURNAL_NAME in os.readlink(path))
    return JournalFile(int(journal.name)).header()["metrics"]


def monitored_rank(port):
    rank = kf.rank()
    url, peer = f"http://127.0.0.{rank + 1}:{port + 10000}/metrics", f"127.0.0.{2 - rank}:{port}"
    out, back = ("egress", "ingress") if rank == 0 else ("ingress", "egress")
    kf.barrier()
    before = scrape(url)
    for _ in range(3):
        kf.send(np.ones(MEBIBYTE, "uint8"), 1) if rank == 0 else kf.recv(0)
    time.sleep(rank)
    kf.all_reduce(np.ones(100))
    grown = {key: value - before.get(key, 0) for key, value in scrape(url).items()}
    assert grown[f"{out}_total_bytes", peer] == pytest.approx(3 * MEBIBYTE, rel=0.01)
    assert 800 <= grown[f"{back}_total_bytes", peer] < 20_000
    assert [grown["kungfu_calls_total", kind] for kind in ("collective", "peer_to_peer")] == [1, 3]
    assert grown[("kungfu_collective_bytes_total",)] == 800
    waited = grown[("kungfu_wait_seconds_total",)]
    assert (0.5 if rank == 0 else 0) < waited <= grown["kungfu_call_seconds_total", "collective"]

    def moves():
        kf.all_reduce(np.ones(1000))
        rates = [scrape(url)[f"{way}_rate_bytes_per_sec", peer] for way in (out, back)]
        return kf.all_reduce(int(min(rates) > 0), op="min")

    wait_until(moves, "a rate")
    # Nothing listens here, since the test holds the port.
    retries = scrape(url)[("kungfu_retries_total",)]
    (router,) = [each for each in gc.get_objects() if type(each) is Router]
    loops = queue.SimpleQueue()
    kf.on_control("loop", lambda *_: loops.put(asyncio.get_running_loop()))
    kf.send_control(rank, "loop", b"")
    with socket.socket() as holder, pytest.raises(kf.KungFuError):
        holder.bind(("127.0.0.1", 0))
        ping = router.ping(f"127.0.0.1:{holder.getsockname()[1]}", timeout=0.5)
        asyncio.run_coroutine_threadsafe(ping, loops.get(timeout=30)).result()
    assert scrape(url)[("kungfu_retries_total",)] > retries


def test_traffic_calls_waits_and_retries():
    port = free_port()
    launch(monitored_rank, [1, 1], port, env=ON, flags=["-port-range", f"{port}-{port}"])


def resized_rank():
    @kf.elastic.run
    def train(state):
        if kf.size() == 2:
            resize(1, state.commit)
        metrics = scrape(own_url())
        names = "kungfu_resizes_total", "kungfu_size", "kungfu_membership_version"
        assert [metrics[(name,)] for name in names] == [1, 1, 1]

    train(kf.elastic.State())


def test_resizes_are_counted(monkeypatch):
    for name, value in ON.items():
        monkeypatch.setenv(name, value)
    launch_elastic(resized_rank, ["-np", "2", "-min-np", "1"])


def displaced_rank():
    kf.init()
    assert scrape(own_url())[("kungfu_size",)] == 1


def test_a_taken_port_is_a_warning():
    port = free_port()
    with socket.create_server(("127.0.0.1", port + 10000)):
        done = launch(displaced_rank, [1], env=ON, flags=["-port-range", f"{port}-{port}"])
    assert f"since it cannot have port {port + 10000}" in done.stderr
