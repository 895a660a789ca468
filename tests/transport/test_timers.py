import math
import time

import pytest

from kungfu.transport.timers import Deadline, StallTimer


def actions(timer, checks=3):
    done = []
    for _ in range(checks):
        if seconds := timer.take_warning():
            done.append(("warn", seconds))
        elif not timer.time_left:
            done.append(("time out", timer.timeout))
    return done


@pytest.mark.parametrize(
    ("stall_warning", "waited", "expected"),
    [
        (1000, 0, []),
        (1000, 2000, [("warn", 1000)]),
        (1000, 3000.5, [("warn", 1000), ("time out", 3000), ("time out", 3000)]),
        (0, 2000, []),
        (0, 3000.5, [("time out", 3000)] * 3),
        (3000, 3000.5, [("time out", 3000)] * 3),
    ],
)
def test_a_stall_timer_warns_at_most_once_and_before_it_times_out(
    stall_warning, waited, expected, monkeypatch
):
    monkeypatch.setattr("kungfu.transport.timers.monotonic", lambda: waited)
    assert actions(StallTimer(3000, stall_warning, 0)) == expected


def test_a_suspension_past_the_deadline_does_not_count(monkeypatch):
    timer = StallTimer(100, 0, 0)
    for now, left in [(30, 70), (5000, 70), (5060, 10), (5071, 0), (9000, 0)]:
        monkeypatch.setattr("kungfu.transport.timers.monotonic", lambda now=now: now)
        assert timer.time_left == left


def test_a_stall_timer_says_when_it_is_next_due():
    timer = StallTimer(3000, 1000, time.monotonic() - 2000)
    assert (timer.limit, timer.due_in) == (1000, 0)
    actions(timer)
    assert timer.limit == 3000 and 800 < timer.due_in <= 1000


def test_a_deadline_may_be_now_or_never():
    assert (Deadline(0).time_left, Deadline(math.inf).time_left) == (0, math.inf)
