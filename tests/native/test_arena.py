import bisect
import gc
import mmap
import os
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kungfu.native import Arena, ffi

PAGE = mmap.PAGESIZE


def offset_of(arena, array):
    found = ffi.cast("kf_shared_array *", arena.locate(array.ctypes.data, array.nbytes))
    return (
        found.offset + array.ctypes.data - int(ffi.cast("size_t", found.address)) if found else -1
    )


def resident(arena):
    return os.fstat(arena.fd).st_blocks * 512


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_peer_reads_an_array_at_the_located_offset():
    arena = Arena()
    first, second = arena.allocate(10), arena.allocate(3 * PAGE + 1)
    second[:] = np.arange(second.size) % 251
    assert (offset_of(arena, first), offset_of(arena, second)) == (0, PAGE)
    part = second[100:9000]
    with mmap.mmap(arena.fd, arena.size, prot=mmap.PROT_READ) as peer:
        start = offset_of(arena, part)
        assert peer[start : start + part.size] == part.tobytes()
    assert resident(arena) == arena.size == 5 * PAGE
    with pytest.raises(PermissionError):
        os.ftruncate(arena.fd, 0)


def test_locate_refuses_what_is_not_inside_one_live_array():
    arena = Arena()
    assert offset_of(arena, np.zeros(8)) == -1
    array, neighbour = arena.allocate(100), arena.allocate(PAGE)
    address = array.ctypes.data
    assert offset_of(arena, array[99:]) == 99
    assert not arena.locate(address, 101)
    assert not arena.locate(neighbour.ctypes.data, PAGE + 1)
    assert offset_of(arena, np.zeros(8)) == offset_of(Arena(), array) == -1
    del array
    assert not arena.locate(address, 1)


def test_a_withdrawn_array_is_no_longer_shared_and_its_range_is_not_used_again():
    arena = Arena()
    array = arena.allocate(PAGE)
    ffi.cast("kf_shared_array *", arena.locate(array.ctypes.data, 1)).is_withdrawn = 1
    assert offset_of(arena, array) == -1
    del array
    assert resident(arena) == 0
    assert offset_of(arena, arena.allocate(1)) == PAGE


def test_memory_goes_with_the_last_view_and_ranges_merge():
    arena = Arena()
    arrays = [arena.allocate(PAGE) for _ in range(4)]
    view = memoryview(arrays[1].view(np.float32)[5:])
    arrays[0] = arrays[2] = arrays[1] = None
    assert resident(arena) == 2 * PAGE
    view[0] = 1.5
    del view
    assert resident(arena) == PAGE
    assert offset_of(arena, arena.allocate(3 * PAGE)) == 0
    arrays.clear()
    assert offset_of(arena, arena.allocate(6 * PAGE)) == 0
    assert (arena.size, resident(arena)) == (6 * PAGE, 0)


def test_arrays_cost_no_descriptor_and_outlive_the_arena():
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    arena = Arena()
    arrays = [arena.allocate(1) for _ in range(2000)]
    del arena
    assert len(os.listdir("/proc/self/fd")) == before + 1
    arrays[-1][0] = 7
    address = arrays[-1].ctypes.data
    arrays.clear()
    assert len(os.listdir("/proc/self/fd")) == before
    with open("/proc/self/maps") as maps:
        assert not [line for line in maps if line.startswith(f"{address:x}-") and "kungfu" in line]


def test_threads_and_collections_never_share_a_range():
    arena = Arena()

    class Cycle:
        def __init__(self, array):
            self.array, self.cycle = array, self

    def churn(seed):
        generator, held = random.Random(seed), []
        for _ in range(300):
            array = arena.allocate(generator.randrange(1, 4 * PAGE))
            array[:] = mark = generator.randrange(1, 256)
            held.append((Cycle(array), mark))
            if len(held) > 6:
                old, mark = held.pop(generator.randrange(len(held)))
                assert (old.array == mark).all()
                assert os.pread(arena.fd, 1, offset_of(arena, old.array))[0] == mark

    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    gc.set_threshold(3, 2, 1000)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(4)))
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
    gc.collect()
    assert resident(arena) == 0
    assert offset_of(arena, arena.allocate(arena.size)) == 0


def test_a_finalizer_inside_allocate_neither_deadlocks_nor_leaks():
    arena = Arena()
    doomed = [arena.allocate(PAGE)]

    def interrupt(frame, event, function):
        if event == "c_call" and function is bisect.insort:  # while the arena edits its lists
            doomed.clear()
            with pytest.raises(OSError, match="interrupted an allocation"):
                arena.allocate(1)

    sys.setprofile(interrupt)
    try:
        kept = arena.allocate(PAGE)
    finally:
        sys.setprofile(None)
    assert (offset_of(arena, kept), offset_of(arena, arena.allocate(1))) == (PAGE, 0)


def test_impossible_requests_are_refused_at_once(monkeypatch):
    arena = Arena()
    assert arena.allocate(0).shape == (0,)
    with pytest.raises(ValueError, match="-1 bytes"):
        arena.allocate(-1)
    # The limit on file sizes keeps a broken check from exhausting the machine.
    run("""
        import pytest, resource
        from kungfu.native import Arena

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(MemoryError, match=r": [1-9][0-9]* remain"):
            Arena().allocate(1 << 50)
    """)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="3072 remain"):
        patch.setattr(Path, "read_text", lambda path: "MemAvailable: 1 kB\nSwapFree: 2 kB")
        arena.allocate(16 << 20)
    arena.max_arrays = 1
    kept = arena.allocate(1)
    with pytest.raises(MemoryError, match="at most 1 arrays"):
        arena.allocate(1)
    assert arena.size == PAGE and offset_of(arena, kept) == 0


def test_a_failed_reservation_loses_no_range():
    run("""
        import resource
        from kungfu.native import Arena

        arena = Arena()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            arena.allocate(2 << 20)
        except OSError as error:
            assert "cannot reserve 2097152 bytes of shared memory" in str(error)
        else:
            raise AssertionError("allocated past the limit")
        array = arena.allocate(1 << 20)
        assert arena.locate(array.ctypes.data, 1) and arena.size == 1 << 20
    """)


def test_a_forked_child_reads_but_cannot_disturb_its_parent():
    run("""
        import os, sys, warnings
        from kungfu.native import Arena

        warnings.simplefilter("ignore", DeprecationWarning)  # NumPy's BLAS has threads.
        arena = Arena()
        freed, written = arena.allocate(9000), arena.allocate(9000)
        freed[:], written[:] = 1, 2
        if not (child := os.fork()):
            assert arena.inherited and (freed == 1).all() and (written == 2).all()
            assert not arena.locate(freed.ctypes.data, 1)
            del freed
            written[:] = 3
            Arena().allocate(9000)[:] = 4
            try:
                arena.allocate(1)
            except OSError:
                sys.exit(0)
            sys.exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert not arena.inherited and (freed == 1).all() and (written == 2).all()
    """)


@pytest.mark.parametrize("refused", [["fallocate"], ["fallocate", "madvise"]])
def test_a_sandbox_that_punches_no_holes_gets_memory_back_or_uses_it_again(monkeypatch, refused):
    for name in refused:
        monkeypatch.setattr(sys.modules[Arena.__module__].libc, name, lambda *arguments: -1)
    arena = Arena()
    for pages in (4, 8, 2, 8):
        arena.allocate(pages * PAGE)[:] = 1
    assert resident(arena) == (8 * PAGE if "madvise" in refused else 0)
