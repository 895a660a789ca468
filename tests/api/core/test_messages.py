"""Messages between whole ranks: in C's one step, with handles, and from several threads."""

import ctypes
import logging
import os
import pickle
import random
import shlex
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kungfu as kf
from support.jobs import launch, ranks

LARGE = 3_000_000
assert_equal = np.testing.assert_array_equal


def values(count, first=0):
    return np.arange(first, first + count, dtype=np.float32)


def repeat_calls(rank, other):
    """From the second time on, C makes the call. It must do just what the first did."""
    read_only = values(6)
    read_only.flags.writeable = False
    arrays = [
        *(values(count) for count in (0, 1, 5000, 70_000, LARGE)),
        *(values(6).reshape(shape) for shape in [(2, 3), (3, 2), (1,) * 30 + (6,)]),
        *(values(6).astype(dtype) for dtype in ("i4", ">f4", "M8[s]", "U3")),
        values(12)[::2],
        np.array(7),
        read_only,
    ]
    for x in arrays * 2:
        for send, recv in [
            (kf.send, kf.recv),
            (lambda *a: kf.send_async(*a).wait(), lambda *a, **k: kf.recv_async(*a, **k).wait()),
        ]:
            if rank == 0:
                assert send(x, 1) is send(x, 1) is None
                continue
            for wrong in (np.zeros(x.size + 1, x.dtype), np.zeros(x.shape, "u1")):
                with pytest.raises(kf.MismatchError, match="is still there"):
                    recv(0, out=wrong)
            out = np.zeros_like(x)
            assert recv(0, out=out) is out
            assert_equal(out, x, strict=True)
            assert_equal(recv(0), x)
    for call, error in [
        (lambda: kf.recv(other, out=read_only), ValueError),
        (lambda: kf.recv(other, out=np.broadcast_arrays(values(1), values(6))[0]), ValueError),
        (lambda: kf.send(values(1), float(other)), TypeError),
        (lambda: kf.send(values(1), bool(other)), TypeError),
        (lambda: kf.send(values(1), other, out=None), TypeError),
        (lambda: kf.send(values(1), other, timeout=-1), ValueError),
        (lambda: kf.recv(other, out=values(1), timeout=0.06), kf.CollectiveTimeoutError),
        (kf.recv_async(other, out=values(1), timeout=0.06).wait, kf.CollectiveTimeoutError),
    ]:
        with pytest.raises(error):
            call()
    assert pickle.loads(pickle.dumps(kf.send)) is kf.send
    kf.barrier()
    kf.send((1, 2, 3, 4), other)
    assert kf.recv(src=other).tolist() == [1, 2, 3, 4]


def receive_thousands_in_reverse(rank, other):
    count, x = 18_000, np.zeros(256, np.int32)
    if rank == 0:
        handles = [kf.send_async(x + index, 1, name=str(index)) for index in range(count)]
        kf.barrier()
        assert kf.wait_all(handles) == [None] * count
        return
    kf.barrier()
    handles = [kf.recv_async(0, name=str(index)) for index in reversed(range(count))]
    assert [x[-1] for x in kf.wait_all(handles)] == list(reversed(range(count)))


def send_while_holding_the_gil(rank, other):
    """Rank 0 stays in one call that keeps the GIL, until rank 1 has had all, and says so."""
    path = kf.broadcast_object(f"{tempfile.gettempdir()}/kungfu-test-{os.getpid()}")
    if rank == 1:
        kf.barrier()
        with open(path, "wb", 0) as fifo:  # It opens once rank 0 has begun to hold the GIL.
            os.unlink(path)
            assert_equal(kf.recv(0), values(LARGE))
            kf.send(values(LARGE, 1), 0)
            assert kf.ping(0) > 0
            fifo.write(b"x")
        return
    os.mkfifo(path)
    handles = kf.send_async(values(LARGE), 1), kf.recv_async(1)
    kf.ping(1)
    kf.barrier()
    assert ctypes.PyDLL(None).system(f"timeout 50 grep -q x {shlex.quote(path)}".encode()) == 0
    assert_equal(kf.wait_all(handles)[1], values(LARGE, 1))


def wait_for_several(rank, other):
    early, late = kf.recv_async(other, name="early"), kf.recv_object_async(other, name="late")
    for wait in (kf.wait_any, kf.wait_all):
        with pytest.raises(TimeoutError, match="waited for again"):
            wait([late, early], timeout=0.01)
    assert kf.wait_any([late, kf.all_reduce_async(rank + 1)]) == (1, 3)
    kf.barrier()
    kf.send(rank, other, name="early")
    assert kf.wait_any([late, early]) == (1, other)
    kf.barrier()
    kf.send_object({"from": rank}, other, name="late")
    assert kf.wait_all(iter([late, early])) == [{"from": other}, other]
    assert kf.wait_all([]) == []
    for call, error in [(lambda: kf.wait_any([]), ValueError), (lambda: kf.wait_all(5), TypeError)]:
        with pytest.raises(error):
            call()

    # A message of the wrong sort goes to the next receive, and not behind later ones.
    wrong, first = kf.recv_async(other), kf.recv_object_async(other)
    kf.send_object("first", other), kf.send_object("second", other)
    assert (first.wait(), kf.recv_object(other)) == ("first", "second")
    with pytest.raises(kf.MismatchError, match="sent an object"):
        kf.wait_all([first, wrong])

    kf.send(values(3), other, name="probed")
    while (found := kf.probe(name="probed")) is None:
        pass
    assert found == (other, np.float32, (3,)) and kf.recv_any("probed")[0] == other


def survive_interrupts(rank, other):
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    handles = [kf.recv_async(other, out=values(1) if n % 2 else None) for n in range(50)]
    for call in [lambda: kf.wait_any(handles), lambda: kf.recv(other, out=values(1))] * 5:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            call()
    kf.barrier()
    for number in range(51):
        kf.send(values(1, number), other)
    assert np.concatenate([*kf.wait_all(handles), kf.recv(other)]).tolist() == list(range(51))


class UnpicklingThread:
    def __reduce__(self):
        return threading.get_ident, ()


def keep_the_loop_free(rank, other):
    """It neither unpickles, nor waits for a call that a signal's handler has cut across."""
    handle = kf.recv_object_async(other)
    kf.send_object(UnpicklingThread(), other)
    kf.save("own", rank)
    answers, waiting = [], [kf.recv_async(other, name="last") for _ in range(200)]

    def ask_the_loop(*_):
        time.sleep(0.06)  # Long enough for a sweep.
        answers.append(kf.request(rank, "own", timeout=30))
        if len(answers) < 8:
            signal.setitimer(signal.ITIMER_REAL, 0.0003)

    signal.signal(signal.SIGALRM, ask_the_loop)
    signal.setitimer(signal.ITIMER_REAL, 0.0003)
    while len(answers) < 8:
        assert not any(each.done() for each in waiting)
    assert answers == [rank] * 8 and handle.wait() == threading.get_ident()
    kf.barrier()
    for _ in waiting:
        kf.send(0, other, name="last")
    kf.wait_all(waiting)


def converse_on_threads(rank, other):
    def converse(thread):
        chance, name = random.Random(thread), f"thread {thread}"
        for turn in range(40):
            count = chance.choice([1, 1, 5000, 70_000, 400_000])
            x, out = values(count, turn + rank), chance.choice([None, values(count)])
            if chance.random() < 0.3:
                got = kf.sendrecv(x, other, other, name=name, out=out)
            else:
                sending = kf.send_async(x, other, name=name)
                got = kf.recv(other, name=name, out=out) if turn % 2 else kf.recv_any(name, out)[1]
                sending.wait()
            assert_equal(got, values(count, turn + other))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))


def use_a_closed_group(rank, other):
    group, x = kf.new_group([0, 1]), values(1)
    for _ in range(2):
        group.send(x, other), group.recv(other, out=x)
    waiting = group.recv_async(other, out=x)
    group.close()
    for call in [waiting.wait, *[lambda: group.send(x, other), lambda: group.recv(0, out=x)] * 3]:
        with pytest.raises(kf.KungFuError, match="closed"):
            call()


def make_all_calls():
    rank = kf.rank()
    for check in [
        repeat_calls,
        receive_thousands_in_reverse,
        send_while_holding_the_gil,
        wait_for_several,
        survive_interrupts,
        keep_the_loop_free,
        converse_on_threads,
        use_a_closed_group,
    ]:
        check(rank, 1 - rank)
        kf.barrier()


@pytest.mark.parametrize(
    "slots", [[2], pytest.param([1, 1], marks=pytest.mark.slow)], ids=["one-host", "two-hosts"]
)
def test_every_form_of_message(slots):
    launch(make_all_calls, slots)


def stall_and_lose_a_rank():
    if kf.rank() == 1:
        kf.recv(0, name="go")
        kf.send(7, 0, name="last words")
        os._exit(0)
    warnings, warned = [], threading.Event()
    logging.getLogger("kungfu").addFilter(lambda r: warnings.append(r.getMessage()) or warned.set())
    handles = [kf.recv_async(1, name=str(index % 2), out=values(1)) for index in range(1000)]
    assert warned.wait(60)
    time.sleep(0.2)
    (warning,) = warnings
    assert "more like it are waiting. Does that rank send" in warning
    kf.send(0, 1, name="go")
    for call in (handles[0].wait, kf.recv_any, lambda: kf.probe(1), kf.probe):
        with pytest.raises(kf.PeerLostError, match="lost rank 1") as caught:
            call()
        assert caught.value.ranks == (1,)
    assert kf.recv_any("last words") == (1, 7)


def test_many_stalls_give_one_warning_and_no_call_waits_for_a_dead_rank():
    with ranks(stall_and_lose_a_rank, [0, 0], env={"KUNGFU_STALL_WARNING": "0.5"}) as (survivor, _):
        survivor.succeed()
