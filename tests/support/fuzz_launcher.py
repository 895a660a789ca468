"""Fuzz targets for the launcher: flags, an agent's frames, and what `kungfu-ctl` is told."""

import contextlib
import json
import os

from kungfu.cli import CommandLineError, HelpRequested, LaunchError, VersionRequested
from kungfu.cli.agent import FrameDecoder, encode
from kungfu.cli.flags import REFUSED, SECTIONS, LaunchOptions, parse_flags
from kungfu.cli.store import LocalJob, parse_announcement, parse_answer
from kungfu.cli.subcommands import format_status

# Random paths are not to be opened. Hostfiles have a target of their own.
_FLAGS = [flag for flags in SECTIONS.values() for flag in flags if flag.field != "hostfile"]


def feed_flags(data):
    argv = os.fsdecode(data).split("\0")
    try:
        values, program = parse_flags(_FLAGS, argv, REFUSED)
    except (HelpRequested, VersionRequested):
        return
    except CommandLineError as error:
        os.fsencode(str(error))  # As it is printed.
        return
    assert program == argv[len(argv) - len(program) :]
    LaunchOptions(program, **values)


def feed_frames(data):
    """The messages are the same however the stream is cut."""

    def decode(size):
        decoder = FrameDecoder()
        pieces = (data[start : start + size] for start in range(0, len(data), size))
        with contextlib.suppress(ValueError):
            return [message for piece in pieces for message in decoder.feed(piece)]

    whole = decode(len(data) or 1)
    assert repr(whole) == repr(decode(7))
    assert all(isinstance(message["data"], bytes) and "kind" in message for message in whole or ())


def feed_status(data):
    try:
        rows = parse_answer(data)
    except LaunchError:
        return
    assert len(json.loads(format_status(rows, as_json=True))["ranks"]) == len(rows)
    assert all(map(str.isprintable, format_status(rows, as_json=False).split("\n")))


def feed_announcement(data):
    if job := parse_announcement(data, LocalJob(1, "job")):
        assert job.program.isprintable() and hash(job.access) is not None


_ROW = {"worker": 0, "host": "a", "pid": 7, "rank": 0, "state": "in a call", "call": "barrier"}
_CALLS = {"seconds": 0.5, "open_calls": 2, "groups": {"world": {"begun": 3, "open": 2}}}
_COMMAND_LINES = [
    b"-np 2 -H a[1-2]:2,[::1] -x A=b --no-stall-check -timeout=1m30s -port-range 7-9 -- p -h",
    b"-rendezvous redis://u:p@h:1/0 -config-server http://h:1/c -rsh 'a' -self ::1 p",
    b"-blacklist-cooldown-range 1 2 -init-version -1 -log-level warn -v=false p",
]
TARGETS = {
    "flags": (feed_flags, [line.replace(b" ", b"\0") for line in _COMMAND_LINES]),
    "agent": (feed_frames, [encode("output", b"text", worker=1) + encode("pong")]),
    "status": (feed_status, [json.dumps([_ROW | _CALLS, {"worker": 1, "state": "x"}]).encode()]),
    "announcement": (feed_announcement, [b'[1, "python a.py", true, "tcp://a:1", "00ff"]']),
}
