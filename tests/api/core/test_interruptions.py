"""Signal handlers, control handlers and exit hooks that cut across calls."""

import gc
import signal
import sys
import threading
import time
from enum import StrEnum

import numpy as np
import pytest

import kungfu as kf
from kungfu._core import join_world
from kungfu.collective.engine import Engine
from support.jobs import launch, ranks


def interrupt_at(point, error, call):
    """Raises where CPython would run a signal's handler for the `point`th time. True if it did."""
    left = point

    def hook(frame, event, argument):
        nonlocal left
        # From Python 3.14 a profiler sees this return, but no handler runs there.
        if event == "c_return" and argument.__name__ == "__enter__":
            return
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            left -= 1
            if left < 0:
                raise error

    try:
        sys.setprofile(hook)
        call()
    except error:
        pass
    finally:
        sys.setprofile(None)
    return left < 0


def settle(engine):
    """Until every abandoned call has ended."""
    deadline = time.monotonic() + 10
    while engine.tasks.all:
        assert time.monotonic() < deadline
        gc.collect(1)
        kf.barrier(name="settle")


def be_interrupted_everywhere():
    sys.unraisablehook = lambda report: None  # An interrupt may fall in a finalizer.
    kf.init()
    (engine,) = [each for each in gc.get_objects() if type(each) is Engine]
    x = np.arange(8, dtype="float32")
    calls = [
        lambda: join_world().all_reduce(x),  # `kf.all_reduce` would run no Python
        lambda: kf.broadcast(x, name="a"),
        lambda: kf.all_gather(x, concat=True, name="a"),
        lambda: kf.grouped_all_reduce([x, 1])[0],
    ]
    for error in (KeyboardInterrupt, InterruptedError):
        for call in calls:
            point = 0
            call()
            while interrupt_at(point, error, call):
                settle(engine)
                assert (call() == x).all()
                point += 1
            assert point > 0

        point, was_interrupted = 0, True
        while was_interrupted:
            outs = [x * 0, np.zeros(())]
            handle = kf.grouped_all_reduce_async([x, 2.0], out=outs, name="a")
            was_interrupted = interrupt_at(point, error, handle.wait)
            try:
                assert handle.wait()[1] == outs[1] == 2
            except (kf.KungFuError, InterruptedError):
                pass
            settle(engine)
            point += 1


def test_an_interrupt_at_any_point_spoils_no_later_call_and_fakes_no_result():
    launch(be_interrupted_everywhere, [1])


def call_from_a_signal_handler():
    x, y, inner = np.ones(3), np.ones(5), []
    kf.all_reduce(x), kf.all_reduce(y)
    if kf.rank() == 0:
        signal.signal(signal.SIGALRM, lambda *_: inner.append(kf.all_reduce(y)))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        outer = kf.all_reduce(x)
    else:
        time.sleep(0.5)
        outer, inner = kf.all_reduce(x), [kf.all_reduce(y)]
    assert (outer.tolist(), inner[0].tolist()) == ([2] * 3, [2] * 5)


def switch_strategy_under_calls():
    for strategy in ["RING", "AUTO"] * 20:
        handle = kf.all_gather_object_async(kf.rank())
        kf.set_strategy(strategy)
        assert handle.wait() == [0, 1]


def wait_in_a_control_handler():
    errors, done = [], threading.Event()

    def handler(rank, data):
        try:
            kf.barrier(name="from a handler")
        except kf.KungFuError as error:
            errors.append(str(error))
        done.set()

    if kf.rank() == 0:
        kf.on_control("go", handler)
        kf.send_control(0, "go", b"")
        assert done.wait(30)
        assert "cannot wait for a call" in errors[0]
    kf.barrier()


def run_the_odd_cases():
    call_from_a_signal_handler()
    switch_strategy_under_calls()
    wait_in_a_control_handler()

    op = StrEnum("Op", {"SUM": "sum"}).SUM if kf.rank() else "sum"
    assert kf.all_reduce(np.ones(7, "i2"), op=op)[0] == 2

    if kf.rank() == 0:
        handles = [kf.all_reduce_async(1), kf.recv_async(1)]
        for handle in handles:
            with pytest.raises(TimeoutError):
                handle.wait(timeout=0.01)
        kf.send(0, 1)
        assert [handle.wait(timeout=30) for handle in handles] == [2, 5]
    else:
        kf.recv(0), kf.all_reduce(1), kf.send(5, 0)

    kf.shutdown()
    assert kf.rank() == 1 or (kf.rank(), kf.size(), threading.active_count()) == (0, 2, 1)

    # A subgroup's calls are flushed at exit like the world's.
    x = np.ones(3_000_000)
    group = kf.new_group([0, 1])
    if kf.rank() == 0:
        group.broadcast_async(x)
    else:
        time.sleep(0.3)
        assert (group.broadcast(x * 0) == 1).all()


def test_handlers_timeouts_and_exit():
    launch(run_the_odd_cases, [2])


def fail_while_a_handler_blocks():
    kf.init()
    is_blocked = threading.Event()
    kf.on_control("block", lambda *_: (is_blocked.set(), time.sleep(100)))
    kf.send_control_async(0, "block", b"")
    assert is_blocked.wait(30)
    raise KeyError


@pytest.mark.slow
def test_a_blocked_handler_does_not_keep_a_failing_rank_alive():
    with ranks(fail_while_a_handler_blocks, [0]) as (rank,):
        assert rank.process.wait(60) == 1
        assert "Does a control handler block?" in rank.output
