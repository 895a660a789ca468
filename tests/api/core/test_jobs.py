"""The blocking API in real processes, against NumPy."""

import gc
import hashlib
import inspect
import itertools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import pytest

import kungfu as kf
from support import BIN, ROOT, long
from support.forking import fork_ranks
from support.jobs import launch
from support.reference import DTYPES, assert_same, ops_for, reduced, scanned, values


def hosts_of(slots):
    return [host for host, count in enumerate(slots) for _ in range(count)]


def everyones(*arguments):
    return [values(rank, *arguments) for rank in range(kf.size())]


def reduce_every_type():
    for strategy in ("AUTO", "RING", "TREE", "BINARY_TREE_STAR"):
        kf.set_strategy(strategy)
        for dtype in DTYPES:
            for op in ops_for(dtype):
                for length in (0, 1, 333):
                    xs = everyones(length, dtype, op)
                    assert_same(kf.all_reduce(xs[kf.rank()], op=op), reduced(xs, op), (dtype, op))
                for exclusive in (False, True) if strategy == "AUTO" else ():
                    result = kf.scan(xs[kf.rank()], op=op, exclusive=exclusive)
                    assert_same(result, scanned(xs, kf.rank(), op, exclusive), (dtype, op))
    strategies = ["AUTO", "RING", "AUTO", "TREE", "AUTO", "BINARY_TREE_STAR"]
    for dtype in DTYPES:
        for op in ops_for(dtype):
            kf.set_strategy(strategies[0])
            strategies.append(strategies.pop(0))
            # A prime period, so that data in the wrong place shows, and past several segments.
            xs = everyones(1009, dtype, op)
            length = 1_200_000 // xs[0].itemsize + 3
            x = np.resize(xs[kf.rank()], length)
            assert kf.all_reduce(x, op=op, out=x) is x
            assert_same(x, np.resize(reduced(xs, op), length), (dtype, op))


@pytest.mark.slow
@pytest.mark.parametrize(
    "slots",
    [
        [1],
        [2],
        [1, 1],
        [3],
        [2, 2],
        [1, 1, 1, 2],
        [3, 3, 1],
        *(long(slots) for slots in ([6], [8], [1] * 8)),
    ],
    ids=str,
)
def test_every_dtype_and_op(slots):
    fork_ranks(reduce_every_type, hosts_of(slots))


def use_every_form(slots):
    rank, size = kf.rank(), kf.size()
    places = [(local, count) for count in slots for local in range(count)]
    assert (kf.local_rank(), kf.local_size()) == places[rank]
    xs = everyones((size, 5))
    x, total = xs[rank], reduced(xs)
    cases = [
        ("all_reduce", (x,), total),
        ("grouped_all_reduce", ([x, x[0]],), [total, total[0]]),
        ("reduce", (x,), None if rank else total),
        ("reduce_scatter", (x,), total[rank : rank + 1]),
        ("scan", (x,), scanned(xs, rank)),
        ("broadcast", (x,), xs[0]),
        ("all_gather", (x,), np.stack(xs)),
        ("gather", (x,), None if rank else np.stack(xs)),
        ("scatter", (x,), xs[0][rank]),
        ("all_to_all", (x,), np.stack(xs)[:, rank]),
        ("barrier", (), None),
        ("consensus", (x,), False),
        ("broadcast_object", ({"rank": rank},), {"rank": 0}),
        ("all_gather_object", (rank,), list(range(size))),
        ("gather_object", (rank,), None if rank else list(range(size))),
        ("scatter_object", (None if rank else range(size),), rank),
        ("sendrecv", (x, (rank + 1) % size, (rank - 1) % size), xs[rank - 1]),
    ]
    for turn in range(3):
        for name, arguments, expected in cases:
            # Any form matches any other.
            if (rank + turn) % 2:
                result = getattr(kf, name)(*arguments)
            else:
                result = getattr(kf, f"{name}_async")(*arguments).wait()
            np.testing.assert_equal(result, expected, name)

    # A call of two requests goes on while its rank is doing something else.
    if rank == 0:
        handle = kf.all_gather_object_async(rank)
        kf.recv(1, name="finished")
        assert handle.wait() == handle.wait() == list(range(size))
    else:
        kf.all_gather_object(rank)
    if rank == 1:
        kf.send(1, 0, name="finished")

    group = kf.new_group([size - 1, 0])
    assert (bool(group), group.size()) == (rank in (0, size - 1), 2)
    if group:
        assert group.rank() == int(rank == 0)
        assert_same(group.broadcast(x, root=0), xs[-1])
        group.close()
    else:
        with pytest.raises(ValueError, match="not in the group"):
            group.all_reduce(x)

    others = kf.split(True if rank else None, -rank)
    if rank:
        assert others.ranks == tuple(range(size - 1, 0, -1))
        assert others.split(rank % 2).ranks == others.ranks[(size - 1 - rank) % 2 :: 2]
    else:
        assert not others
        with pytest.raises(ValueError, match=r"split\(None\)"):
            others.barrier()

    kf.save("weights", x, version=3)
    kf.barrier()
    assert_same(kf.request((rank + 1) % size, "weights", version=3), xs[(rank + 1) % size])
    with pytest.raises(kf.NotSavedError):
        kf.request(0, "weights", version=4)
    queue = kf.new_queue(0, 2)
    assert (queue is None) == (rank not in (0, 2))
    for number in range(5):
        if rank == 0:
            queue.put(number)
        elif rank == 2:
            assert queue.get() == number
    heard = threading.Event()
    kf.on_control("hello", lambda source, data: (source, data) == (1, b"!") and heard.set())
    if rank == 1:
        kf.send_control(0, "hello", b"!")
    assert rank != 0 or heard.wait(30)
    assert kf.ping(0) >= 0
    kf.barrier()

    shared = kf.empty(500_000)
    for session in range(2):
        shared[:] = rank + session
        kf.all_reduce(shared, out=shared)
        assert (shared == sum(range(session, size + session))).all()
        if len(slots) == 1:
            maps = Path("/proc/self/maps").read_text().splitlines()
            assert sum("kungfu-arena" in line for line in maps) == size
        kf.shutdown()
        assert threading.active_count() == 1
    with pytest.raises(kf.KungFuError if group else ValueError):
        group.barrier()


@pytest.mark.parametrize("slots", [[3], [1, 2, 1]], ids=str)
def test_every_call_in_both_forms(slots):
    launch(use_every_form, slots, slots)


def reduce_shared_arrays():
    """Each rank's arrays start elsewhere within a page, and must give the bits of ordinary ones."""
    rank, pool = kf.rank(), kf.empty(12 << 20, "uint8")
    for dtype, nbytes in itertools.product(("f2", "f4", "c16"), (66_000, (4 << 20) + 4112)):
        x = np.random.default_rng(rank).random(nbytes // np.dtype(dtype).itemsize).astype(dtype)
        source, target = (
            pool[start + 1001 * rank :][:nbytes].view(dtype) for start in (16, 6 << 20)
        )
        for out in source, target:
            pool[:], source[:] = 9, x
            expected = pool.copy()
            start = out.ctypes.data - pool.ctypes.data
            expected[start:][:nbytes] = kf.all_reduce(x, op="avg").view("u1")
            kf.all_reduce(source, op="avg", out=out)
            assert np.array_equal(pool, expected)


def test_shared_arrays_at_any_offset():
    fork_ranks(reduce_shared_arrays, hosts_of([3]))


def repeat_calls():
    """The second time, a call takes a shortcut, which must notice whatever has changed."""
    rank, xs = kf.rank(), everyones((2, 6))
    x, total = xs[rank], reduced(xs)
    for _ in range(3):
        for op in ("sum", "max"):
            assert_same(kf.all_reduce(x, op=op), reduced(xs, op))
            assert_same(kf.reduce_scatter(x, op=op), reduced(xs, op)[rank : rank + 1])
        for exclusive in (False, True):
            result = kf.scan(x, exclusive=exclusive, out=np.ones_like(x))
            assert_same(result, scanned(xs, rank, "sum", exclusive))
        for root in (0, 1):
            assert_same(kf.broadcast(x, root=root, out=np.empty_like(x)), xs[root])
            for call, expected in (kf.reduce, total), (kf.gather, np.stack(xs)):
                result = call(x, root=root, out=(out := np.zeros_like(expected)))
                assert result is (out if rank == root else None)
                assert_same(out, expected if rank == root else np.zeros_like(out))
                assert (call(x, root=root) is None) == (rank != root)
        root = np.array(0)
        for _ in range(2):
            assert_same(kf.broadcast(x, root=root), xs[root])
            root += 1
        assert_same(kf.all_gather(x), np.stack(xs))
        assert_same(kf.all_gather(x, concat=True), np.concatenate(xs))
        assert_same(kf.all_to_all(y := x.copy(), out=y), np.stack(xs)[:, rank])
        assert_same(kf.all_reduce(x.astype("int32")), total.astype("int32"))
        assert_same(kf.all_reduce(x.astype(">f4")).astype("f4"), total)
        assert_same(kf.all_reduce(np.asfortranarray(x)), total)
        assert_same(kf.all_reduce(x, out=np.empty((2, 6), "f4", order="F")), total)
        both = np.resize(x, 13)
        assert_same(kf.all_reduce(both[:12], out=both[1:]), total.ravel())
        assert_same(kf.all_reduce(x.ravel(), out=np.empty(12, "f4")), total.ravel())
        kf.all_reduce(y := x.copy(), out=y)
        y.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            kf.all_reduce(y, out=y)
        with pytest.raises(ValueError, match="out is"):
            kf.all_reduce(x, out=np.empty((6, 2), "f4"))
        with pytest.raises(kf.MismatchError):
            kf.all_reduce(x, op="max" if rank else "sum")
        time.sleep(0.1 * rank)
        assert_same(kf.all_reduce(x), total)


@pytest.mark.parametrize("slots", [[2], [1, 1]], ids=str)
@pytest.mark.slow
def test_repeated_calls(slots):
    fork_ranks(repeat_calls, hosts_of(slots))


def call_back_to_back():
    """Nothing is checked between calls, so a fast rank is always treading on a slow one's heels."""
    rank, size, chance = kf.rank(), kf.size(), random.Random(0)
    pattern = np.arange(400_000, dtype="float32") % 1009
    shared = kf.empty(len(pattern))
    names = ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
    for _ in range(12):
        calls = []
        for turn in range(12):
            name, root = chance.choice([*names, "all_reduce"]), chance.randrange(size)
            shape = size, chance.choice([1, 80, 5000, 30_000, 40_000, 70_000])
            xs = [
                pattern[turn + 7 * r :][: shape[0] * shape[1]].reshape(shape) for r in range(size)
            ]
            options = {"root": root} if name in ("reduce", "broadcast") else {}
            x = xs[rank]
            if name == "all_reduce" and turn == 5:
                x = options["out"] = shared[: x.size].reshape(shape)
                x[:] = xs[rank]
            calls.append((name, xs, root, x, options, chance.choice(["", "", "_async"])))
        results = [getattr(kf, name + form)(x, **options) for name, _, _, x, options, form in calls]
        for (name, xs, root, *_, form), result in zip(calls, results, strict=True):
            expected = {
                "all_reduce": lambda xs, root: sum(xs),
                "reduce": lambda xs, root: sum(xs) if rank == root else None,
                "broadcast": lambda xs, root: xs[root],
                "all_gather": lambda xs, root: xs,
                "reduce_scatter": lambda xs, root: sum(x[rank : rank + 1] for x in xs),
                "all_to_all": lambda xs, root: [x[rank] for x in xs],
            }[name](xs, root)
            assert np.array_equal(result.wait() if form else result, expected), name
    # A broadcast of 1, 2 or 3 chunks leaves the board's cells turned in each possible way.
    large, small = pattern[:90_000], pattern[1:257]
    for length in (50_000, 100_000, 150_000):
        kf.broadcast(pattern[:length])
        results = [(kf.all_reduce(large), kf.all_reduce(small)) for _ in range(50)]
        assert all((a == size * large).all() and (b == size * small).all() for a, b in results)


@pytest.mark.slow
@pytest.mark.parametrize("slots", [[2], [3], [3, 2], [2, 2]], ids=str)
def test_random_calls_back_to_back(slots):
    fork_ranks(call_back_to_back, hosts_of(slots))


def call_from_threads():
    lengths = np.random.default_rng(0).choice([1, 500, 20_000, 200_000], 50)
    tensors = [
        [np.random.default_rng([r, i]).normal(size=n).astype("f4") for i, n in enumerate(lengths)]
        for r in range(kf.size())
    ]

    def submit(index):
        time.sleep(random.random() * 0.003)
        call = kf.all_reduce_async if random.random() < 0.5 else kf.all_reduce
        result = call(tensors[kf.rank()][index], name=f"grad/{index}")
        return index, result.wait() if isinstance(result, kf.Handle) else result

    hashes = set()
    with ThreadPoolExecutor(50) as pool:
        for _ in range(5):
            results = dict(pool.map(submit, random.sample(range(50), 50)))
            hashes.add(hashlib.sha256(b"".join(results[i].tobytes() for i in range(50))).digest())
    assert len(hashes) == 1
    assert kf.consensus(hashes.pop())
    for index in range(50):
        np.testing.assert_allclose(results[index], sum(row[index] for row in tensors), atol=1e-5)

    handle = kf.barrier_async(name="twice")
    with pytest.raises(ValueError, match="still in flight"):
        kf.barrier(name="twice")
    handle.wait()
    kf.barrier(name="twice")


@pytest.mark.parametrize("slots", [[3], [2, 1]], ids=str)
def test_named_calls_from_many_threads(slots):
    fork_ranks(call_from_threads, hosts_of(slots))


def races_unnamed_calls():
    x = np.ones(1)
    for _ in range(2):  # The second time, the calls take the shortcut.
        with ThreadPoolExecutor(2) as pool:
            if kf.rank() == 0:
                calls = as_completed([pool.submit(kf.all_reduce, x) for _ in range(2)])
                with pytest.raises(ValueError, match="another thread is inside an unnamed call"):
                    next(calls).result()
            kf.barrier(name="refused")
            assert (kf.all_reduce(x) if kf.rank() else next(calls).result()) == 2


def test_an_unnamed_call_beside_another_threads_is_refused():
    fork_ranks(races_unnamed_calls, [0, 0])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.alone
def test_64_ranks_keep_few_connections():
    # A script, because 64 imports of this module would take most of the time.
    script = """if True:
        import os, stat, numpy as np, kungfu as kf
        for length in (1, 40_000, 540_000):
            x = np.ones(length, "float32")
            assert (kf.all_reduce(x, out=x) == 64).all()
        assert kf.broadcast(x + kf.rank()).max() == 64
        assert kf.all_gather(kf.rank()).tolist() == list(range(64))
        paths = filter(os.path.exists, (f"/proc/self/fd/{fd}" for fd in range(500)))
        print(sum(stat.S_ISSOCK(os.stat(path).st_mode) for path in paths))
        kf.barrier()
    """
    hosts = ",".join(f"127.0.0.{host}:2" for host in range(1, 33))
    job = [BIN / "kungfu-run", "-q", "-np", "64", "-H", hosts, sys.executable, "-Pc", script]
    lines = subprocess.run(job, check=True, capture_output=True, text=True).stdout.splitlines()
    assert len(lines) == 64
    # Six doublings, each with a control connection both ways and about as many lanes.
    assert max(int(line.split()[-1]) for line in lines) <= 4 * 6 + 10


def memory(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def reduce_a_gibibyte(strategies):
    x = np.ones(2**28, "float32")
    before = memory("VmRSS")
    for turn, strategy in enumerate(strategies, 1):
        kf.set_strategy(strategy)
        kf.all_reduce(x, out=x)
        assert x.min() == x.max() == kf.size() ** turn
    assert memory("VmHWM") - before < 64


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("slots", [[2], [2, 1]], ids=str)
def test_a_gibibyte_in_place_needs_little_more_memory(slots):
    launch(reduce_a_gibibyte, slots, ["AUTO", "BINARY_TREE_STAR"])


def pass_two_gibibytes(as_object_too):
    length = 2**31 + 8
    marks = [0, 2**31 - 1, 2**31, length - 1]
    x = np.zeros(length, "uint8")
    x[marks] = [9] * 4 if kf.rank() else [1, 2, 3, 4]
    kf.broadcast(x, out=x)
    kf.all_reduce(x, out=x)
    assert (x[marks].tolist(), np.count_nonzero(x)) == ([2, 4, 6, 8], 4)
    if not as_object_too:
        return
    payload = None if kf.rank() else x.tobytes()
    del x
    payload = kf.broadcast_object(payload)
    assert (len(payload), [payload[mark] for mark in marks]) == (length, [2, 4, 6, 8])


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("slots", "as_object_too"), [long([2], True), ([1, 1], False)], ids=str)
def test_sizes_are_64_bit(slots, as_object_too):
    launch(pass_two_gibibytes, slots, as_object_too, timeout=280)


def run_long():
    def work(turns):
        for turn in turns:
            x = np.ones(turn % 3000 + 1)
            kf.all_reduce(x, out=x)
            kf.all_reduce_async(x, name=f"step {turn}").wait()
            kf.broadcast_async(np.ones(5000))  # Never waited for.
            if turn % 10 == 0:
                kf.all_gather_object("x" * turn)
                kf.sendrecv(x, 1 - kf.rank(), 1 - kf.rank(), name=str(turn))
        gc.collect()
        return memory("VmRSS")

    # By then every cache is full.
    warm = work(range(17_000))
    assert work(range(17_000, 27_000)) - warm < 2


@pytest.mark.slow
@pytest.mark.long
def test_memory_stays_flat():
    launch(run_long, [2])


def count_python_calls():
    x, calls = np.ones(1), []
    for all_reduce in (kf.all_reduce, kf.new_group([0]).all_reduce):
        all_reduce(x, out=x)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        all_reduce(x, out=x)
        sys.setprofile(None)
    assert [code.co_name for code in calls] == ["blocking"]  # the group's method


def test_a_repeated_all_reduce_goes_straight_to_c():
    fork_ranks(count_python_calls, [0])


def test_the_public_names_are_the_calls_of_a_group_and_a_few_more():
    calls = {name for name in vars(kf.Group) if not name.startswith("_")} - {"close"}
    errors = [
        f"{kind}Error" for kind in "CollectiveTimeout KungFu Mismatch NotSaved PeerLost".split()
    ]
    others = "Group Handle Queue empty init launch shutdown wait_all wait_any".split()
    assert kf.__all__ == sorted([*calls, *errors, *others])
    assert set(kf.__all__) <= set(dir(kf))
    assert kf.gather_async.__doc__.startswith("As `all_gather`")
    assert list(inspect.signature(kf.gather_async).parameters)[:2] == ["x", "root"]


def test_importing_starts_nothing_and_a_lone_process_is_a_job():
    script = """if True:
        import os, sys
        import kungfu as kf
        assert not hasattr(kf, "__wrapped__") and not hasattr(kf, "transport")
        assert "numpy" not in sys.modules
        from kungfu import *
        links = [os.readlink(f"/proc/self/fd/{fd}") for fd in range(3, 50) if os.path.exists(f"/proc/self/fd/{fd}")]
        assert not [link for link in links if "socket" in link], links
        assert __import__("threading").active_count() == 1
        assert not {"torch", "tensorflow"} & set(sys.modules)
        print(kf.rank(), kf.size(), kf.all_reduce([1.5], op="avg"))
    """  # noqa: E501
    done = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0 1 [1.5]\n", "")


@pytest.mark.slow
def test_the_demo_reaches_the_weights_of_one_process(tmp_path):
    demo = [sys.executable, ROOT / "examples/digits.py", "--save"]
    subprocess.run([*demo, tmp_path / "1.npz"], check=True, capture_output=True)
    job = [BIN / "kungfu-run", "-np", "4", *demo, tmp_path / "4.npz"]
    output = subprocess.run(job, check=True, capture_output=True, text=True).stdout
    assert "4 ranks ended with identical weights" in output
    assert float(output.rpartition("accuracy ")[2].partition("%")[0]) > 95
    alone, together = np.load(tmp_path / "1.npz"), np.load(tmp_path / "4.npz")
    for name in alone:
        np.testing.assert_allclose(together[name], alone[name], atol=1e-10)
