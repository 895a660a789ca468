import os
import pty
import re
import signal
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kungfu.cli.output import LineBuffer, LinePrefixer

UNRULY = """
    import os, sys, time
    mark = b"AB"[int(os.environ["RANK"]):][:1]
    def write(data):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    def pause(name):
        while not os.path.exists(name):
            time.sleep(0.01)
    write(b"\\r" + mark + b" 10%")
    write(b"\\r" + mark + b" 20% \\xe2\\x96")
    pause("first")
    write(b"\\x88\\n" + mark + b"\\xff\\n" + mark + b" waiting")
    pause("second")
    os.write(1, b"\\n" + mark * 2**20 + b"\\n")
    write(mark + b" end")
"""


def test_unruly_output(launcher):
    job = launcher.start("-q -np 2 -logdir logs/new", script=UNRULY).wait_for(" 20% ", 2)
    assert b"\xe2" not in job.raw
    (launcher.folder / "first").touch()
    job.wait_for(" waiting", 2)
    (launcher.folder / "second").touch()
    shown = {b"0": [], b"1": []}
    for line in filter(None, re.split(b"[\r\n]", job.wait().raw)):
        rank, text = re.fullmatch(rb"\[127\.0\.0\.1\.(\d)::stdout\] (.*)", line).groups()
        shown[rank].append(text)
    for rank, mark in ((b"0", b"A"), (b"1", b"B")):
        written = b"\r@ 10%\r@ 20% \xe2\x96\x88\n@\xff\n@ waiting\n" + b"@" * 2**20 + b"\n@ end"
        written = written.replace(b"@", mark)
        assert b"".join(shown[rank]) == re.sub(b"[\r\n]", b"", written)
        log = launcher.folder / f"logs/new/127.0.0.1.{rank.decode()}.stdout.log"
        assert log.read_bytes() == written
    assert job.raw.endswith(b" end\n") and job.out.count("\u2588") == 2
    assert len(os.listdir(launcher.folder / "logs/new")) == 2


@given(st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.text("x\r\n", max_size=5))))
def test_sources_never_share_a_line(writes):
    screen, holders, shown = LinePrefixer(), {b"a": LineBuffer(), b"b": LineBuffer()}, b""
    for source, text in writes:
        data = text.encode().replace(b"x", source)
        shown += screen.render(source, source.upper(), holders[source].feed(data))
    for source, holder in holders.items():
        shown += screen.render(source, source.upper(), holder.release(final=True))
        shown += screen.finish(source)
    for line in shown.split(b"\n"):
        assert re.fullmatch(rb"(Aa*)?(\r(Aa*)?)*|(Bb*)?(\r(Bb*)?)*", line)
    for source in holders:
        assert shown.count(source) == sum(text.count("x") for s, text in writes if s == source)


def test_a_long_line_that_comes_in_pieces_stays_whole():
    holder = LineBuffer()
    assert [holder.feed(b"x" * 65536) for _ in range(16)] == [b""] * 16
    assert holder.feed(b"\nrest") == b"x" * 2**20 + b"\n"


def test_streams_stay_apart_and_can_be_hidden(launcher):
    program = ["sh", "-c", "echo out; echo; echo err >&2"]
    shown, hidden = launcher.start("-q", program), launcher.start("-q -v=false -logdir .", program)
    assert shown.wait().out == "[127.0.0.1.0::stdout] out\n[127.0.0.1.0::stdout] \n"
    assert shown.err == "[127.0.0.1.0::stderr] err\n"
    assert hidden.wait().out == hidden.err == ""
    assert (launcher.folder / "127.0.0.1.0.stderr.log").read_text() == "err\n"
    assert len(list(launcher.folder.glob("*.log"))) == 2


@pytest.mark.parametrize(
    ("no_color", "label"), [("", b"\x1b[1;32m127.0.0.1.0\x1b[m"), ("1", b"127.0.0.1.0")]
)
def test_colour_on_a_terminal(launcher, no_color, label):
    ours, theirs = pty.openpty()
    launcher.start("-q echo hi", stdout=theirs, env={"TERM": "xterm", "NO_COLOR": no_color}).wait()
    assert os.read(ours, 100).startswith(b"[" + label + b"::stdout] hi")
    os.close(ours)
    os.close(theirs)


def wait_until_stalled(launcher, job):
    """Returns the workers, once none of them has written anything for a while."""
    history = []

    def stalled():
        workers = [p for p in psutil.Process(job.process.pid).children(True) if p.name() == "seq"]
        history.append([worker.io_counters().write_chars for worker in workers])
        return len(workers) == 2 and history[-25:] == [history[-1]] * 25 and workers

    return launcher.wait_until(stalled)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_holds_workers_back_and_loses_nothing(launcher, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    job = launcher.start("-q -np 2 seq -f %0100.0f 60000", stdout=writer)
    os.close(writer)
    wait_until_stalled(launcher, job)
    with open(reader, "rb") as pipe:
        lines = pipe.read().splitlines()
    job.wait()
    for rank in range(2):
        prefix = b"[127.0.0.1.%d::stdout] " % rank
        expected = [prefix + b"%0100d" % number for number in range(1, 60001)]
        assert [line for line in lines if line.startswith(prefix)] == expected


def test_a_stuck_reader_delays_neither_failure_nor_signal(launcher):
    job = launcher.start("-q -np 2 seq 100000000", stdout=subprocess.PIPE)
    job.family = wait_until_stalled(launcher, job)
    job.family[0].kill()
    job.wait_for("was killed by SIGKILL")
    assert job.survivors() == []
    job.process.terminate()
    job.wait(128 + signal.SIGKILL)


def test_a_reader_that_leaves_ends_the_job_unless_there_are_logs(launcher):
    endless = launcher.start("-q -np 2 yes", stdout=subprocess.PIPE)
    logged = launcher.start("-q -logdir . seq 200000", stdout=subprocess.PIPE)
    for job in (endless, logged):
        job.process.stdout.readline()
        job.process.stdout.close()
        job.process.stdout = None
    assert endless.wait(141).err == "[E] the reader of stdout went away\n"
    assert "cannot write stdout" in logged.wait(0).err
    assert (launcher.folder / "127.0.0.1.0.stdout.log").read_text().endswith("\n200000\n")


def test_a_closed_or_full_stdout_does_not_stop_the_job(launcher):
    program = ["sh", "-c", "seq 100000; exit 5"]
    closed = launcher.start(program, enter=["sh", "-c", 'exec "$@" <&- >&-', "sh"])
    full = launcher.start(program, enter=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    assert closed.wait(5).err == "[E] rank 0 on 127.0.0.1 exited with status 5\n"
    assert full.wait(5).err.count("cannot write stdout: No space left on device") == 1


def test_a_job_whose_output_is_lost_does_not_exit_with_0(launcher):
    (launcher.folder / "127.0.0.1.0.stdout.log").symlink_to("/dev/full")
    program = ["sh", "-c", "echo result; touch ended$$"]
    full = launcher.start(program, enter=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    for job in (full, launcher.start("-logdir .", program)):
        assert "No space left on device" in job.wait(1).err
    assert len(list(launcher.folder.glob("ended*"))) == 2
