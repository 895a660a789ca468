"""Publishers and subscribers on real sockets. Each loopback address counts as a host."""

import asyncio
import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from kungfu import KungFuError
from kungfu.transport import HandshakeError, PeerGoneError, Router, TransportTimeoutError
from kungfu.transport.arrays import View
from kungfu.transport.routing import peers_of, stats_of
from kungfu.weights import Publisher, Subscriber
from support import ROOT
from support.routers import reserved_address

MIB = 1 << 20
RANDOM = np.random.default_rng(0)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def traffic(endpoint, column):
    return sum(counts[column] for counts in stats_of(endpoint._router).traffic.values())


def memories():
    """The shared memory of versions that this process has open, by inode."""
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:kungfu " in os.readlink(path):  # not the arena or the journal
                found.add(path.stat().st_ino)
    return found


def same(ours, theirs):
    spell = lambda x: (x.dtype, x.shape, x.tobytes())  # noqa: E731
    return {k: spell(x) for k, x in ours.items()} == {k: spell(x) for k, x in theirs.items()}


@pytest.fixture
def stack():
    threads, before = set(threading.enumerate()), memories()
    gc.disable()  # Versions are too large to wait for it.
    try:
        with contextlib.ExitStack() as stack:
            yield stack
        assert set(threading.enumerate()) <= threads and memories() <= before
    finally:
        gc.enable()


@pytest.fixture
def publisher(stack):
    return stack.enter_context(Publisher(timeout=60))


@pytest.fixture
def subscribe(stack, publisher):
    def subscribe(host=1, **options):
        count = publisher.subscribers
        made = Subscriber(publisher.address, address=f"127.0.0.{host}:0", timeout=60, **options)
        stack.enter_context(made)
        wait_until(lambda: publisher.subscribers > count)
        return made

    return subscribe


@pytest.fixture
def subscribe_in_process(stack, publisher):
    def subscribe(host):
        script = f"""
import sys
from kungfu.weights import Subscriber
subscriber = Subscriber({publisher.address!r}, address="127.0.0.{host}:0")
sys.stdin.read()"""
        count = publisher.subscribers
        process = subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        wait_until(lambda: publisher.subscribers > count)
        return process

    return subscribe


def test_every_kind_of_array_arrives_exactly(publisher, subscribe):
    bits = RANDOM.integers(0, 1 << 16, 100_001, np.uint16)  # With NaNs of many payloads.
    grid = RANDOM.normal(size=(30, 70))
    sent = {"bf16": bits.view(ml_dtypes.bfloat16), "odd": np.arange(3, dtype="u1"), "grid": grid}
    sent |= {"strided": grid.T, "none": np.zeros((0, 2)), "scalar": np.array(-0.0), "tied": grid}
    subscriber, new = subscribe(2), {}
    assert subscriber.poll(new) is subscriber.version is None
    assert publisher.publish(sent, version=np.int64(7)) == subscriber.update(new) == 7
    assert same(sent, new) and new["tied"] is new["grid"]

    new["strided"] = np.empty((30, 70)).T
    arrays, bits[::1000], sent["scalar"][()] = dict(new), 5, 0.0
    assert publisher.publish(sent) == subscriber.update(new) == subscriber.version == 8
    assert same(sent, new) and all(new[name] is array for name, array in arrays.items())

    # A trainer that has rolled back, to another model.
    publisher.publish(sent := {"other": np.ones(5)}, version=3)
    wait_until(lambda: subscriber.poll(new := {}) == 3 and same(sent, new))
    with pytest.raises(TransportTimeoutError, match="published none since 3"):
        subscriber.update({}, timeout=0.2)


def test_a_torch_model(publisher, subscribe):
    import torch

    def model():
        layers = torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50)
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers).bfloat16()

    ours, theirs, subscriber, new = model(), model(), subscribe(), {}
    ours(x := torch.arange(9))
    publisher.publish(ours.state_dict())
    subscriber.update(theirs.state_dict())
    assert torch.equal(ours.eval()(x), theirs.eval()(x))
    publisher.publish(dict(ours.named_parameters()))
    subscriber.update(new)
    assert all(torch.equal(new[name], each) for name, each in ours.named_parameters())

    flat, theirs = torch.arange(6.0).view(2, 3), torch.zeros(2, 3)
    publisher.publish({"all": flat, "column": flat[:, 1]})
    with pytest.raises(ValueError, match="'column' shares memory with 'all'"):
        subscriber.update({"all": theirs, "column": theirs[:, 2]})
    subscriber.update({"all": theirs, "column": theirs[:, 1]})
    assert torch.equal(flat, theirs)


def test_an_interrupt_leaves_one_version(publisher, subscribe, monkeypatch):
    subscriber, copy_from = subscribe(), View.copy_from
    publisher.publish(sent := {"a": np.ones(2), "b": np.ones(2)})

    def interrupted(view, data):
        copy_from(view, data)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(View, "copy_from", interrupted)
    with pytest.raises(KeyboardInterrupt):
        subscriber.update(got := {"a": np.zeros(2), "b": np.zeros(2)})
    assert same(sent, got) and subscriber.version == 1


def test_threads_publish_and_close(publisher, subscribe):
    subscriber, versions = subscribe(), []

    def repeat(call):
        with pytest.raises(KungFuError, match="r is closed"):
            while True:
                call()

    def publish():
        versions.append(publisher.publish({"w": np.ones(50_000)}))

    with ThreadPoolExecutor(3) as pool:
        loops = [pool.submit(repeat, x) for x in (publish, publish, lambda: subscriber.update({}))]
        wait_until(lambda: len(versions) > 200)
        subscriber.close()
        publisher.close()
    assert not any(each.exception() for each in loops)
    assert sorted(versions) == list(range(1, len(versions) + 1))


def test_bad_input_is_explained_and_changes_nothing(publisher, subscribe):
    subscriber, one = subscribe(), np.ones(2)
    for state_dict, version, error, text in [
        ([one], None, TypeError, "dict of arrays"),
        ({}, None, ValueError, "nothing to publish"),
        ({"step": 3}, None, TypeError, "'step' is a int"),
        ({"inner": {"a": one}}, None, TypeError, "'inner' is a dict"),
        ({0: one}, None, TypeError, "must be strings"),
        ({"a": np.array([object()])}, None, TypeError, "'a': .*references"),
        ({"a": one}, 1.5, TypeError, "version="),
        ({"a": one}, 2**63, ValueError, "64 bits"),
    ]:
        with pytest.raises(error, match=text):
            publisher.publish(state_dict, version)
    publisher.publish({"a": one, "b": 2 * one})
    a, frozen = (memory := np.zeros(4))[:2], np.zeros(2)
    frozen.flags.writeable = False
    for others, text in [
        ({}, "'b' is missing"),
        ({"b": np.zeros(2), "c": np.zeros(2)}, "'c' was not published"),
        ({"b": np.zeros(2, "f4")}, r"float32\[2\], but was published as float64\[2\]"),
        ({"b": frozen}, "'b': .*read-only.*empty dict"),
        ({"b": a}, "'b' shares memory with 'a'"),
        ({"b": memory[1:3]}, "'b' shares memory with 'a'"),
        ({"b": memory[3::-2]}, "'b' shares memory with 'a'"),
        ({"a": memory[::2], "b": memory[::2]}, "'b' shares memory with 'a'"),
    ]:
        with pytest.raises(ValueError, match=text):
            subscriber.update({"a": a, **others})
        assert not memory.any()
    assert subscriber.update({"a": memory[::2], "b": memory[1::2]}) == 1
    assert memory.tolist() == [1, 2, 1, 2]
    subscriber.close()
    with pytest.raises(KungFuError, match="Subscriber is closed"):
        subscriber.update({})


def test_the_publisher_sends_one_copy_and_then_only_changes(publisher, subscribe):
    hosts = [2, 3, 3, 4, 5, 3, 6]
    silent = subscribe(7, relay=False)
    subscribers = [*map(subscribe, hosts), silent, subscribe(8)]
    wait_until(lambda: len(publisher._rounds.held) == len(subscribers))
    sent = {"w": RANDOM.integers(0, 1 << 16, 2 * MIB, np.uint16).view(ml_dtypes.bfloat16)}
    for share, limit in [(1, 1.05), (0.01, 0.05), (0, 0.02), (0.3, 0.7)]:
        changed = RANDOM.random(2 * MIB) < share
        sent["w"].view(np.uint16)[changed] += 1
        before = [traffic(publisher, 0), *(traffic(each, 1) for each in subscribers)]
        wait_until(lambda: len(set(publisher._rounds.held.values())) == 1)
        version = publisher.publish(sent)
        for subscriber in subscribers:
            assert subscriber.update(got := {}) == version and same(sent, got)
        after = [traffic(publisher, 0), *(traffic(each, 1) for each in subscribers)]
        shares = np.subtract(after, before) / (4 * MIB)
        assert shares.max() < limit and shares[[2, 3, 6]].sum() < limit
    assert traffic(silent, 0) < MIB
    # Two versions on each host, and at the publisher the newest and one to write to.
    assert len(memories()) == 2 * 7
    wait_until(lambda: len(publisher._rounds.rounds) == 1)

    before, late = traffic(publisher, 0), subscribe(9)
    assert late.update(got := {}) == version and same(sent, got)
    assert traffic(publisher, 0) - before < MIB


def test_versions_are_whole_and_in_order_while_they_come_faster_than_they_travel(
    publisher, subscribe
):
    subscribers, last, failures = [subscribe(host) for host in (1, 2, 2, 3)], 150, []

    def follow(subscriber):
        got, seen = {}, [0]
        while seen[-1] != last:
            seen.append(subscriber.update(got))
            if seen[-1] <= seen[-2] or any((x != seen[-1]).any() for x in got.values()):
                return failures.append(seen)

    threads = [threading.Thread(target=follow, args=(each,)) for each in subscribers]
    for thread in threads:
        thread.start()
    sent = {name: np.zeros(100_000, np.int32) for name in "abc"}
    for version in range(1, last + 1):
        for array in sent.values():
            array[:] = version
        publisher.publish(sent)
        assert len(publisher._rounds.rounds) <= 4
    for thread in threads:
        thread.join()
    assert not failures and [each.version for each in subscribers] == [last] * 4


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_subscribers_get_round_a_relay_that_fails(
    publisher, subscribe, subscribe_in_process, fault
):
    relay = subscribe_in_process(2)
    behind = [subscribe(2), subscribe(3), subscribe(4)]
    # Frozen, it is still given the first place in the chain.
    relay.send_signal(signal.SIGSTOP)
    for version in range(1, 4):
        publisher.publish(sent := {"w": RANDOM.normal(size=MIB)})
        if version == 1:
            wait_until(lambda: all(each._fetcher.other for each in behind))
            relay.send_signal(fault)
        for subscriber in behind:
            assert subscriber.update(got := {}) == version and same(sent, got)
    publisher.close(timeout=0)


def test_damage_at_a_relay_is_found_and_mended(publisher, subscribe, caplog):
    relay = subscribe(2)
    publisher.publish(sent := {"w": RANDOM.normal(size=50_000)})
    relay.update({})
    os.pwrite(relay._fetcher.whole.descriptor, b"damage", 70_000)
    assert subscribe(3).update(got := {}) == 1 and same(sent, got)
    assert "failed its checksum" in caplog.text
    # Changes to a damaged base come out wrong too.
    sent["w"][0] = 1
    publisher.publish(sent)
    assert relay.update(got) == 2 and same(sent, got)


def test_a_publisher_that_comes_late_leaves_and_comes_back(stack):
    with reserved_address() as address:
        subscriber = stack.enter_context(Subscriber(address, address="127.0.0.2:0", timeout=60))
        with pytest.raises(TransportTimeoutError, match=r"has not answered.*refused"):
            subscriber.update({}, timeout=0.2)
        for life in (1.0, 2.0):
            with Publisher(address) as publisher:
                wait_until(lambda: publisher.subscribers)
                publisher.publish(sent := {"w": np.full(MIB, life)})
            # Closing has waited for the last version to be taken.
            got = {}
            assert subscriber.update(got) == 1 and same(sent, got)
            with pytest.raises(PeerGoneError, match="closed its router"):
                subscriber.update(got)


@pytest.fixture
def held(monkeypatch):
    """`release` lets the transfers to host 9 go on, and `waits` says that an `update` does."""
    held = SimpleNamespace(release=threading.Event(), waits=threading.Event())
    call, wait_for = Router.call, Subscriber._wait_for

    async def call_later(router, peer, name, *rest):
        while name == "chunk" and "127.0.0.9:" in router.address and not held.release.is_set():
            await asyncio.sleep(0.005)
        return await call(router, peer, name, *rest)

    monkeypatch.setattr(Router, "call", call_later)
    monkeypatch.setattr(Subscriber, "_wait_for", lambda *args: held.waits.set() or wait_for(*args))
    return held


def test_an_update_follows_the_publisher_that_takes_over(stack, held):
    with reserved_address() as address, ThreadPoolExecutor(1) as pool:
        subscriber = stack.enter_context(Subscriber(address, address="127.0.0.9:0", timeout=600))
        with Publisher(address) as first:
            first.publish({"w": np.zeros(2)}, version=50)
            update = pool.submit(subscriber.update, {})
            wait_until(lambda: held.waits.is_set() and subscriber._fetcher.other)
            first.close(0)
        with Publisher(address) as second:
            second.publish({"w": np.ones(2)}, version=40)
            held.release.set()
            assert update.result(60) == 40


def test_an_update_waits_for_a_slow_publisher_but_not_a_frozen_one(
    publisher, subscribe, held, monkeypatch
):
    monkeypatch.setattr("kungfu.weights._subscriber._SILENT_SECONDS", 0.2)
    subscriber, thaw = subscribe(9), threading.Event()
    (release := held.release).set()
    fetcher, call = subscriber._fetcher, subscriber._router.call
    publisher.publish({"w": np.zeros(2)})
    wait_until(lambda: fetcher.whole)
    release.clear()
    publisher.publish({"w": np.ones(2)})
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(subscriber.update, {}, 600)
        wait_until(lambda: held.waits.is_set() or update.done())
        publisher._thread.loop.call_soon_threadsafe(thaw.wait, 60)
        assert update.result(60) == 1
    thaw.set()
    release.set()
    wait_until(lambda: fetcher.whole.manifest.version == 2)

    async def behind_chunks(peer, name, *rest):
        if name == "newest" and fetcher.whole.manifest.version == 2:
            fetcher.chunks_taken += 1
            await asyncio.sleep(0.01)
            release.set()
            raise TransportTimeoutError("timed out")
        return await call(peer, name, *rest)

    release.clear()
    subscriber._router.call = behind_chunks
    publisher.publish({"w": np.ones(2)})
    assert subscriber.update({}) == 3


def test_a_relay_says_at_once_that_it_has_moved_on(publisher, subscribe, held, monkeypatch):
    monkeypatch.setattr("kungfu.weights._fetcher._PING_SECONDS", 600)
    relay = subscribe(2)
    assert publisher.publish({"w": np.zeros(2)}) == relay.update({})
    slow = subscribe(9)
    wait_until(lambda: slow._fetcher.other)
    for _ in range(3):
        assert publisher.publish({"w": np.zeros(2)}) == relay.update({})
    held.release.set()
    assert slow.update({}) == 4 and not slow._fetcher._avoided


def test_a_wrong_address_is_reported_to_one_who_only_polls(stack, monkeypatch, caplog):
    monkeypatch.setattr("kungfu.weights._subscriber._DIAL_SECONDS", 0.1)
    with reserved_address() as address, Subscriber(address) as subscriber:
        wait_until(lambda: f"cannot get weights from {address}" in caplog.text)
        assert subscriber.poll({}) is None


def test_subscribers_beside_the_publisher_stay_out_of_the_chain(publisher, subscribe):
    publisher.publish({"w": np.ones(MIB, np.uint8)})
    for subscriber in (beside := subscribe(1), subscribe(2)):
        assert subscriber.update({}) == 1
    assert traffic(beside, 0) < MIB // 10 and traffic(publisher, 0) > 2 * MIB


def test_it_is_encrypted_and_closed_to_strangers(stack, publisher, subscribe):
    subscribe(2)
    (peer,) = peers_of(publisher._router).events.present
    assert peer.channels and all(channel.stream._stream.tls for channel in list(peer.channels))
    for options, text in [({"secret": b"other"}, "secret differs"), ({"encrypt": False}, "TLS")]:
        with Subscriber(publisher.address, address="127.0.0.3:0", **options) as stranger:
            with pytest.raises(HandshakeError, match=text):
                stranger.update({}, timeout=30)


@pytest.mark.slow
def test_the_learner_of_the_example_outlives_an_actor():
    example = ROOT / "examples" / "actor_learner.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    starts = [int(number) for number in re.findall(r"from version (\d+)", done.stdout)]
    assert starts[0] == 1 and starts[1] > 150 and starts[2] > 300
    assert (done.stdout.count("joined"), done.stdout.count("lost")) == (3, 1)
    assert int(re.findall(r"(\d+)% of guesses", done.stdout)[-1]) > 80  # Chance is 25%.
    assert done.stdout.endswith("exit statuses: [-9, 0, 0]\n") and "Traceback" not in done.stderr
