"""Ordering, reuse and error paths of GPU copies, against the fake runtime."""

import ctypes
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kungfu.native import CudaError, DeviceMemory, Mirror, cuda_error_text, lib
from support import ROOT, fake_cuda
from support.fake_cuda import FakeDeviceArray, allow, counters

MIB = 1 << 20
SCENARIOS = {}


def scenario(function):
    """Runs in a process of its own, with a fresh runtime and pool."""
    SCENARIOS[function.__name__] = function
    return function


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def memory(array, device=None):
    return DeviceMemory(array.address, array.nbytes, device, array.stream or 1)


def host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def current_device():
    device = ctypes.c_int()
    fake_cuda.runtime().cudaGetDevice(ctypes.byref(device))
    return device.value


def wait_for_columns(mirror, row_bytes):
    while not (result := lib.kf_mirror_loaded(mirror.handle, row_bytes)):
        os.sched_yield()
    assert result == 1


def invert(data, **options):
    """Sends `data` through a mirror and back, in place."""
    array = FakeDeviceArray(data, **options)
    mirror = Mirror(memory(array), memory(array))
    try:
        assert mirror.source_address == mirror.target_address != 0
        mirror.wait_loaded(30)
        host(mirror.target_address, data.size)[:] = ~host(mirror.source_address, data.size)
        mirror.store_all()
        mirror.wait_settled(30)
    finally:
        mirror.close()
    assert np.array_equal(array.to_numpy(), ~data)


@scenario
def loads_follow_every_kind_of_stream():
    for stream in ["new", 1, 2, None]:
        for size in [1, MIB - 1, MIB, 2 * MIB + 3]:
            invert(noise(size, size), stream=stream)

    allow("producers", 0)
    array = FakeDeviceArray(noise(100), stream=1)
    mirror = Mirror(DeviceMemory(array.address, 100, 0, 0), None)
    assert mirror.target_address == 0
    with pytest.raises(TimeoutError, match=r"within 0\.05 s"):
        mirror.wait_loaded(0.05)
    other = FakeDeviceArray(noise(100), stream=None)
    Mirror(DeviceMemory(other.address, 100, 0, 2), None).wait_loaded(30)  # It holds up no other.
    allow("producers")
    mirror.wait_loaded(30)
    assert np.array_equal(host(mirror.source_address, 100), noise(100))


@scenario
def columns_are_stored_while_later_ones_load():
    data = noise(3 * (2 * MIB + 5)).reshape(3, -1)
    array = FakeDeviceArray(data)
    both = memory(array)
    allow("loads", 3)
    stores = counters()["stores"]
    mirror = Mirror(both, both, rows=3)
    staged = host(mirror.source_address, data.size).reshape(3, -1)
    wait_for_columns(mirror, MIB)
    assert lib.kf_mirror_loaded(mirror.handle, MIB + 1) == 0
    assert np.array_equal(staged[:, :MIB], data[:, :MIB])

    staged[:, :MIB] = 7
    for row_bytes in range(0, MIB + 1, 4096):
        assert lib.kf_mirror_store(mirror.handle, row_bytes) == 0
    assert counters()["stores"] == stores + 3
    while not (array.to_numpy()[:, :MIB] == 7).all():
        assert lib.kf_mirror_settled(mirror.handle) == 0
    assert np.array_equal(array.to_numpy()[:, MIB:], data[:, MIB:])

    allow("loads")
    mirror.wait_loaded(30)
    assert np.array_equal(staged[:, MIB:], data[:, MIB:])
    staged[:, MIB:] = 9
    lib.kf_mirror_store(mirror.handle, MIB + 10)
    lib.kf_mirror_store(mirror.handle, 5)
    mirror.wait_settled(30)
    assert np.array_equal(array.to_numpy()[:, : MIB + 10], staged[:, : MIB + 10])
    assert np.array_equal(array.to_numpy()[:, MIB + 10 :], data[:, MIB + 10 :])


@scenario
def a_stream_never_gets_more_copies_than_it_holds():
    data = noise(130 * (MIB + 1))
    array = FakeDeviceArray(data, stream=None)
    mirror = Mirror(memory(array), None, rows=130)
    mirror.wait_loaded(30)
    assert counters()["loads"] <= 256
    assert np.array_equal(host(mirror.source_address, data.size), data)


@scenario
def stores_follow_the_targets_producer():
    allow("producers", 0)
    array = FakeDeviceArray(noise(100))
    mirror = Mirror(None, memory(array))
    assert mirror.source_address == 0
    mirror.wait_loaded(0)
    host(mirror.target_address, 100)[:] = 7
    mirror.store_all()
    with pytest.raises(TimeoutError):
        mirror.wait_settled(0.05)
    allow("producers")
    mirror.wait_settled(30)
    assert (array.to_numpy() == 7).all()


@scenario
def stores_spare_an_overlapping_source():
    data = noise(4 * MIB)
    array = FakeDeviceArray(data, stream=None)
    source = memory(array)
    allow("loads", 1)
    mirror = Mirror(source, DeviceMemory(array.address + 3 * MIB, MIB, None, 1))
    wait_for_columns(mirror, MIB)
    host(mirror.target_address, MIB)[:] = 7
    mirror.store_all()
    with pytest.raises(TimeoutError):
        mirror.wait_settled(0.05)
    allow("loads")
    mirror.wait_settled(30)
    assert np.array_equal(host(mirror.source_address, data.size), data)
    assert (array.to_numpy()[3 * MIB :] == 7).all()


@scenario
def devices_are_restored_but_never_woken():
    invert(noise(100), device=1)
    array = FakeDeviceArray(noise(100), device=1)
    mirror = Mirror(memory(array), None)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(mirror.wait_loaded, 30).result()
    assert counters()["contexts"] == 0b10

    for device in (0, 1):
        fake_cuda.runtime().cudaSetDevice(device)
        source = FakeDeviceArray(noise(100), device=device)
        target = FakeDeviceArray(noise(100, 1), device=1 - device)
        mirror = Mirror(memory(source, device), memory(target))
        mirror.wait_loaded(30)
        ctypes.memmove(mirror.target_address, mirror.source_address, 100)
        mirror.store_all()
        mirror.wait_settled(30)
        mirror.close()
        assert np.array_equal(target.to_numpy(), noise(100))
        assert current_device() == device


@scenario
def the_pool_stays_flat_and_never_overlaps():
    array = FakeDeviceArray(np.zeros(8 * MIB, np.uint8), stream=None)
    random = np.random.default_rng(0)
    live = []
    for _ in range(2000):
        size = int(random.integers(1, MIB // 4))
        mirror = Mirror(None, DeviceMemory(array.address, size, 0, 1))
        start = mirror.target_address
        assert all(start + size <= begin or end <= start for _, begin, end in live)
        live.append((mirror, start, start + size))
        if len(live) > 16:
            live.pop(random.integers(len(live)))[0].close()
    del mirror, live  # Forgotten mirrors go back too, and the pieces make a whole block again.
    Mirror(None, memory(array)).close()
    assert counters()["pinned_allocations"] == 1 and counters()["streams"] == 17

    invert(noise(2 * MIB))
    before = counters()
    invert(noise(2 * MIB))
    assert counters()["events"] == before["events"]


@scenario
def threads_share_the_pool():
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: invert(noise(5000 * seed, seed), stream=2), range(1, 100)))
    assert counters()["streams"] <= 8


@scenario
def closing_keeps_memory_until_its_copies_end():
    array = FakeDeviceArray(noise(100), stream=None)
    for kind, arrays in [("loads", (memory(array), None)), ("stores", (None, memory(array)))]:
        allow(kind, 0)
        mirror = Mirror(*arrays)
        address = mirror.source_address or mirror.target_address
        mirror.store_all()
        mirror.close()
        mirror.close()
        with pytest.raises(ValueError, match="closed"):
            mirror.wait_loaded(1)
        assert Mirror(None, memory(array)).target_address != address
        allow(kind)
        fake_cuda.drain()
        assert Mirror(None, memory(array)).target_address == address


@scenario
def an_abandoned_store_never_lands():
    allow("producers", 0)
    array = FakeDeviceArray(noise(100))
    mirror = Mirror(None, memory(array))
    mirror.store_all()
    mirror.close()
    allow("producers")
    fake_cuda.drain()
    assert np.array_equal(array.to_numpy(), noise(100))


@scenario
def every_failing_call_is_reported_and_loses_nothing():
    data = noise(MIB + 1)
    invert(noise(1))  # The first array checks the path.
    for call, after in [
        *[("GetDevice", 0), ("ThreadExchangeStreamCaptureMode", 0), ("EventCreateWithFlags", 0)],
        *[("PointerGetAttributes", 1), ("StreamIsCapturing", 0), ("StreamWaitEvent", 0)],
        *[("EventRecord", count) for count in range(4)],
        *[("MemcpyAsync", count) for count in range(3)],
        *[("EventQuery", 0), ("StreamQuery", 0)],
    ]:
        fake_cuda.fail(f"cuda{call}", 2, after=after)
        with pytest.raises(CudaError, match=r"out of memory \(CUDA error 2\)\. Free some"):
            invert(data)
        assert fake_cuda.runtime().cudaGetLastError() == 0
        fake_cuda.drain()
        Mirror(None, None).close()
    invert(noise(8 * MIB))
    assert counters()["pinned_allocations"] == 1 and counters()["streams"] == 3

    mirror = Mirror(memory(FakeDeviceArray(data)), None)
    fake_cuda.fail("cudaEventQuery", 700)
    assert lib.kf_mirror_loaded(mirror.handle, 1) == -700
    assert lib.kf_mirror_store(mirror.handle, 1) == lib.kf_mirror_settled(mirror.handle) == -700
    assert cuda_error_text(-700) == cuda_error_text(700) == "fake (CUDA error 700)."


@scenario
def a_check_that_could_not_run_is_tried_again():
    for call in ("StreamCreateWithFlags", "Malloc", "HostAlloc", "MemcpyAsync"):
        fake_cuda.fail(f"cuda{call}", 2)
        with pytest.raises(CudaError, match="out of memory"):
            invert(noise(1))
    invert(noise(1))


@scenario
def bad_arrays_are_refused():
    os.environ["KUNGFU_PINNED_BYTES"] = str(MIB)
    data = noise(100)
    array = FakeDeviceArray(data)
    with pytest.raises(CudaError, match="does not know the array's address"):
        Mirror(DeviceMemory(data.ctypes.data, 100, None, 1), None)
    with pytest.raises(CudaError, match="CUDA error 101"):
        Mirror(memory(array, device=5), None)
    with pytest.raises(ValueError, match="negative"):
        Mirror(memory(array, device=-1), None)
    fake_cuda.runtime().fake_capture(array.stream, True)
    with pytest.raises(CudaError, match="outside the capture"):
        Mirror(memory(array), None)
    with pytest.raises(CudaError, match="KUNGFU_PINNED_BYTES"):
        invert(noise(MIB + 1))
    invert(noise(MIB))
    assert counters()["pinned_bytes"] == MIB


@scenario
def a_forked_child_is_refused():
    array = FakeDeviceArray(noise(100))
    mirror = Mirror(memory(array), None)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        with pytest.raises(CudaError, match="forked"):
            Mirror(memory(array), None)
        with pytest.raises(CudaError, match="forked"):
            mirror.wait_loaded(30)
        mirror.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    mirror.wait_loaded(30)
    assert np.array_equal(host(mirror.source_address, 100), noise(100))


@pytest.mark.parametrize("name", SCENARIOS)
def test_mirror(fakes, name):
    settings = fakes | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, __file__, name]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=60)


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
    assert counters()["device_synchronizes"] == counters()["blocking_streams"] == 0
