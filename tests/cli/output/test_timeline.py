"""kungfu-run -timeline."""

import json
import resource
import time
from collections import Counter
from itertools import groupby, pairwise

from kungfu.native.journal_file import JournalEntry
from kungfu.native.timeline import Timeline

NAME = 'a "b"\n</script>\\ \N{GREEK SMALL LETTER ALPHA}'
CALLS = f"""
    import time
    import numpy as np
    import kungfu as kf

    x = np.ones(3)
    for _ in range(1000):
        kf.all_reduce(x)
    handles = [kf.all_reduce_async(x, name=f"grad/{{n}}") for n in range(3)]
    [handle.wait() for handle in handles]
    kf.sendrecv(x, 1 - kf.rank(), 1 - kf.rank())
    time.sleep(0.5 * kf.rank())
    kf.barrier(name={NAME!r})
"""


def calls_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def check_calls(path, start):
    calls = calls_in(path)
    named = ["sendrecv", f"barrier {NAME}", *(f"all_reduce grad/{n}" for n in range(3))]
    for rank in (0, 1):
        own = Counter(call["name"] for call in calls if call["pid"] == rank)
        assert own == {"all_reduce": 1000, **dict.fromkeys(named, 1)}
    assert all(start < call["ts"] / 1e6 < time.time() for call in calls)
    calls.sort(key=lambda call: (call["pid"], call["tid"], call["ts"]))
    for _, row in groupby(calls, lambda call: (call["pid"], call["tid"])):
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in pairwise(row))
    early, late = (call for call in calls if call["name"].startswith("barrier"))
    assert early["dur"] >= early["args"]["waited_us"] >= late["ts"] - early["ts"] - 1000


def test_one_trace_holds_every_call_of_every_rank(launcher, sshd, port):
    path, start = launcher.folder / "trace.json", time.time()
    path.write_text("an older file " * 100_000)
    flags = "-np 2 -H 127.0.0.1,127.0.0.2:1:pet-name -timeline trace.json", sshd.flags
    launcher.start(*flags, script=CALLS).wait()
    check_calls(path, start)

    flags = f"-np 2 -H 127.0.0.1,127.0.0.2 -port {port} --timeline-filename trace.json"
    for job in [launcher.start(flags, f"-self 127.0.0.{n}", script=CALLS) for n in (1, 2)]:
        job.wait()
    check_calls(path, start)


def test_it_is_readable_after_a_crash_of_a_rank_or_the_launcher(launcher):
    script = """
        import os, sys, time
        import kungfu as kf

        kf.barrier(name="first")
        if kf.rank() == 1 and sys.argv[1:]:
            handle = kf.barrier_async(name="alone")
            os.kill(os.getpid(), 9)
        time.sleep(100)
    """
    path, program = launcher.folder / "trace.json", launcher.script(script)
    launcher.start("-np 2 -timeline trace.json", program, "die").wait(137)
    own = [(call["name"], call["args"]["state"]) for call in calls_in(path) if call["pid"] == 1]
    assert own == [("barrier first", "done"), ("barrier alone", "unfinished")]

    path.write_text("")
    job = launcher.start("-np 2 -timeline trace.json", program)
    launcher.wait_until(lambda: path.read_text().count("barrier first") == 2)
    job.process.kill()
    job.wait(-9)
    assert len(calls_in(path)) == 2


def test_events_stay_apart_when_the_wall_clock_steps_back(tmp_path):
    timeline = Timeline(str(path := tmp_path / "trace.json"), print)
    timeline.begin("run")
    for begun, shift in [(0, 5000), (2000, 3000)]:
        entry = JournalEntry(begun, begun, begun + 1000, 0, "done", "barrier", "")
        look = {"header": {}, "entries": [entry], "lost": 0, "now_ns": 0, "wall_ns": shift}
        timeline.add(look, [])
    timeline.close()
    assert [(call["ts"], call["tid"]) for call in calls_in(path)] == [(5, 0), (5, 1)]


def test_calls_that_no_journal_holds_are_said_to_be_missing(launcher, tmp_path):
    script = """
        import os, time

        if os.environ["KUNGFU_RANK"] == "1":
            del os.environ["KUNGFU_JOURNAL"]  # As in a container of its own.
        import kungfu as kf

        groups = [kf.new_group([0]) for _ in range(32)]
        print("ready")
        while not os.path.exists("asked"):
            time.sleep(0.02)
    """
    scope = {"KUNGFU_CTL_SCOPE": str(tmp_path)}
    job = launcher.start("-q -np 2 -timeline trace.json", script=script, env=scope)
    job.wait_for("ready", 2)
    table = launcher.start("status", command="kungfu-ctl", env=scope).wait().out
    (launcher.folder / "asked").touch()
    assert "so some calls are not shown: rank 0." in table
    assert "lacks some groups of rank 0" in job.wait().err
    assert "has no calls of 1 of the workers" in job.err


def test_a_bad_or_full_file_costs_no_job(launcher):
    refused = launcher.start("-timeline missing/trace.json touch started").wait(2)
    assert "cannot write the -timeline missing/trace.json" in refused.err
    assert "not a regular file" in launcher.start("-timeline /dev/null touch started").wait(2).err
    assert not (launcher.folder / "started").exists()

    script = """
        import os, time
        import kungfu as kf

        kf.barrier()
        while not os.path.exists("full"):
            time.sleep(0.02)
        for _ in range(1000):
            kf.barrier()
    """
    path = launcher.folder / "trace.json"
    job = launcher.start("-q -timeline trace.json", script=script)
    launcher.wait_until(lambda: path.exists() and "barrier" in path.read_text())
    resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE, (5000, 5000))
    (launcher.folder / "full").touch()
    assert "the timeline trace.json ends early" in job.wait(1).err
    assert 1 <= len(calls_in(path)) < 1001
