"""The agent: runs one host's workers for the launcher, which it hears on stdin and stdout.

The same agent runs on this machine and behind ssh. Its rules:
- When its input ends, for whatever reason, it ends every descendant and exits.
- It never blocks on the launcher. Workers wait instead, when their output is not taken.
- What a worker wrote is sent before the news that it ended.
- Its clock stands still while it is suspended, so no wait runs out during that.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import resource
import selectors
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from kungfu.cli.agent._frames import GREETING, FrameDecoder, encode, from_wire
from kungfu.cli.agent._host import (
    NotReadyError,
    check_program,
    choose_address,
    describe_host,
    enter_directory,
    original_environment,
)
from kungfu.cli.agent._input import WorkerInput
from kungfu.cli.agent._journals import WorkerJournals
from kungfu.cli.agent._limits import explain_limit
from kungfu.cli.agent._processes import (
    KILL_TIMEOUT,
    fork_guard,
    frozen_processes,
    reap,
    signal_descendants,
)
from kungfu.cli.agent._relay import StoreRelay
from kungfu.native.system_calls import die_with_parent

_TICK = 0.5  # The longest sleep. Any more time between two turns was a suspension.
_LINGER = 0.5  # For what outlives a finished worker and is about to end by itself, such as `tee`.
_MAX_UNSENT = 1 << 20
_F_GETPIPE_SZ = 1032
_NEVER = float("inf")


class Agent:
    """The agent's event loop. A command of kind K is handled by `_on_K`."""

    def __init__(self) -> None:
        self._environment = original_environment()
        self._control = selectors.DefaultSelector()
        self._outputs = selectors.EpollSelector()  # Nested in the first while output is wanted.
        self._decoder = FrameDecoder()
        self._unsent = bytearray(GREETING)
        self._workers: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._sessions: dict[int, int] = {}  # By worker. What it started may outlive it.
        self._session_owners: dict[int, int] = {}
        self._session_signals: list[tuple[float, int, tuple[int, ...]]] = []
        self._paused = False
        self._reports_sigterm = False
        self._link_timeout = _NEVER
        self._now = self._last_heard = 0.0
        self._grace = self._preemption_grace = 0.0  # From SIGTERM to SIGKILL.
        self._stopped_at = _NEVER
        self._terminate_at = _NEVER
        self._kill_at = _NEVER
        self._reservation: socket.socket | None = None
        self._relay: StoreRelay | None = None
        self._input: WorkerInput | None = None
        self._journals = WorkerJournals(self._send)
        # Each worker costs three descriptors here, but gets the limit that the user set.
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1],) * 2)

    def run(self) -> None:
        self._catch_signals()
        os.set_blocking(1, False)
        self._control.register(0, selectors.EVENT_READ, self._read_commands)
        self._send("hello", **describe_host(self._environment))
        turned = time.monotonic()
        while True:
            remain = self._report_exits()
            now = self._now
            if now > self._last_heard + self._link_timeout:
                self._stop()
            if self._kill_at != _NEVER and (not remain or now > self._kill_at + KILL_TIMEOUT):
                break
            if now >= self._kill_at:
                signal_descendants(signal.SIGKILL)
            elif now >= self._terminate_at:
                self._terminate_at = _NEVER
                signal_descendants(signal.SIGTERM, signal.SIGCONT)
            if len(self._unsent) < _MAX_UNSENT:
                self._journals.report_if_due()
            self._flush()
            self._signal_sessions(now)
            self._watch(1, selectors.EVENT_WRITE, bool(self._unsent), lambda _: self._flush())
            wanted = not self._paused and len(self._unsent) < _MAX_UNSENT
            self._watch(self._outputs.fileno(), selectors.EVENT_READ, wanted, self._read_outputs)
            idle = self._kill_at == _NEVER and not self._session_signals
            idle = idle and not self._journals.has_timeline
            ready = self._control.select(_TICK if idle else 0.05)
            before, turned = turned, time.monotonic()
            self._now += min(turned - before, _TICK + 0.1)
            for key, events in ready:
                key.data(events)
        for key in list(self._outputs.get_map().values()):
            self._read_output(*key.data)
        self._send("goodbye")
        with selectors.PollSelector() as writable:
            writable.register(1, selectors.EVENT_WRITE)
            while self._unsent and writable.select(KILL_TIMEOUT):
                self._flush()

    def _catch_signals(self) -> None:
        wakeups, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)

        def on_wakeup(events: int) -> None:
            numbers = set(os.read(wakeups, 4096)) - {signal.SIGCHLD}
            if self._reports_sigterm and numbers == {signal.SIGTERM}:
                self._send("sigterm")
            elif numbers:
                self._stop(is_preempted=signal.SIGTERM in numbers)

        self._control.register(wakeups, selectors.EVENT_READ, on_wakeup)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def _watch(self, descriptor: int, events: int, wanted: bool, callback: Any) -> None:
        if wanted and descriptor not in self._control.get_map():
            self._control.register(descriptor, events, callback)
        elif not wanted and descriptor in self._control.get_map():
            self._control.unregister(descriptor)

    def _send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        self._unsent += encode(kind, data, **fields)

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(1, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self._stop()

    def _read_commands(self, events: int) -> None:
        try:
            data = os.read(0, 1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._control.unregister(0)
            self._stop()
        self._last_heard = self._now
        for command in self._decoder.feed(data):
            getattr(self, "_on_" + command["kind"])(command)

    def _on_prepare(self, command: dict[str, Any]) -> None:
        self._grace, self._preemption_grace = command["graces"]
        address, free_port = None, 0
        try:
            if command["directory"] is not None:
                enter_directory(from_wire(command["directory"]))
            check_program(from_wire(command["program"]), from_wire(command["path"]))
            if command["addresses"]:
                address, self._reservation = choose_address(command["addresses"], command["ports"])
                free_port = self._reservation.getsockname()[1]
        except NotReadyError as error:
            return self._send("not_ready", reason=str(error), status=error.status)
        if command["relay"]:
            self._relay = StoreRelay(command["relay"], self._control, self._send)
        relay_port = self._relay.port if self._relay else 0
        self._send("ready", address=address, free_port=free_port, relay_port=relay_port)

    def _on_start(self, command: dict[str, Any]) -> None:
        if self._kill_at != _NEVER:
            return
        worker, agent = command["worker"], os.getpid()
        added = {from_wire(name): from_wire(text) for name, text in command["environment"].items()}
        added.update(self._journals.open(worker, command["ring"]))

        def set_up() -> None:
            die_with_parent(agent)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            if command["cpus"]:
                os.sched_setaffinity(0, command["cpus"])

        try:
            process = subprocess.Popen(
                [from_wire(word) for word in command["arguments"]],
                env={**self._environment, **added},
                stdin=subprocess.PIPE if command["has_input"] else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=set_up,
            )
        except (OSError, subprocess.SubprocessError) as error:
            limit = explain_limit(error)
            self._send(
                "not_started", worker=worker, reason=limit or str(error), is_limit=bool(limit)
            )
            self._journals.close(worker)
            return self._send("exit", worker=worker, status=126)
        self._send("started", worker=worker, pid=process.pid)
        self._workers[process.pid] = worker, process
        self._sessions.pop(self._session_owners.get(process.pid, -1), None)  # Its id was reused.
        self._sessions[worker], self._session_owners[process.pid] = process.pid, worker
        for stream, pipe in (("stdout", process.stdout), ("stderr", process.stderr)):
            assert pipe is not None
            os.set_blocking(pipe.fileno(), False)
            self._outputs.register(pipe, selectors.EVENT_READ, (worker, stream, pipe))
        if process.stdin is not None:
            if self._input is not None:
                self._input.close()
            ask = functools.partial(self._send, "wants_input", worker=worker)
            self._input = WorkerInput(process.stdin, self._control, ask)

    def _on_input(self, command: dict[str, Any]) -> None:
        if self._input is not None:
            self._input.deliver(command["data"])

    def _on_find_frozen(self, command: dict[str, Any]) -> None:
        sessions = {pid: worker for pid, (worker, _) in self._workers.items()}
        self._send("frozen", processes=frozen_processes(sessions))

    def _on_read_journals(self, command: dict[str, Any]) -> None:
        self._journals.report_all()
        self._send("journals_read")

    def _on_signal(self, command: dict[str, Any]) -> None:
        for pid in self._workers:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.Signals[command["name"]])

    def _on_stop_worker(self, command: dict[str, Any]) -> None:
        """Ends one worker and what it started, or what it left behind."""
        worker = command["worker"]
        start = self._now + (0 if self._sessions.get(worker) in self._workers else _LINGER)
        self._session_signals += [
            (start, worker, (signal.SIGTERM, signal.SIGCONT)),
            (start + self._grace, worker, (signal.SIGKILL,)),
        ]

    def _signal_sessions(self, now: float) -> None:
        for when, worker, numbers in self._session_signals:
            if when <= now and worker in self._sessions:
                signal_descendants(*numbers, session=self._sessions[worker])
        self._session_signals = [entry for entry in self._session_signals if entry[0] > now]

    def _on_report_sigterm(self, command: dict[str, Any]) -> None:
        """Passes SIGTERM on from now on: in an elastic job, it asks this host to leave."""
        self._reports_sigterm = True

    def _on_suspend(self, command: dict[str, Any]) -> None:
        self._link_timeout = _NEVER
        signal_descendants(signal.SIGSTOP)
        self._send("suspended")

    def _on_continue(self, command: dict[str, Any]) -> None:
        signal_descendants(signal.SIGCONT)

    def _on_pause(self, command: dict[str, Any]) -> None:
        self._paused = command["paused"]

    def _on_ping(self, command: dict[str, Any]) -> None:
        # If the launcher's host goes dark, this one's sshd may not notice for hours.
        self._link_timeout = command["timeout"]
        self._send("pong")

    def _on_relay(self, command: dict[str, Any]) -> None:
        assert self._relay is not None
        self._relay.deliver(command["number"], command["data"])

    def _on_stop(self, command: dict[str, Any]) -> None:
        self._stop(command["is_preempted"])
        if command["at_once"]:
            self._kill_at, self._preemption_grace = self._now, self._now - self._stopped_at

    def _stop(self, is_preempted: bool = False) -> None:
        if self._kill_at == _NEVER:
            self._report_exits()
            self._send("stopping", is_preempted=is_preempted)
            self._stopped_at = self._terminate_at = self._now + (0 if self._workers else _LINGER)
            self._kill_at = self._stopped_at + self._grace
        # A scheduler signals every process, and we may first hear of a worker that died of it.
        if is_preempted:
            self._kill_at = self._stopped_at + self._preemption_grace

    def _report_exits(self) -> bool:
        """Reports the workers that have ended. Returns whether any descendant remains."""
        ended, remain = reap()
        for pid, status in ended.items():
            if pid in self._workers:
                worker, process = self._workers.pop(pid)
                process.returncode = status
                for stream, pipe in (("stdout", process.stdout), ("stderr", process.stderr)):
                    if pipe is not None and not pipe.closed:
                        self._read_output(worker, stream, pipe)
                self._journals.close(worker)
                self._send("exit", worker=worker, status=status)
        return remain

    def _read_outputs(self, events: int) -> None:
        for key, _ in self._outputs.select(0):
            self._read_output(*key.data)

    def _read_output(self, worker: int, stream: str, pipe: Any) -> None:
        try:
            data = os.read(pipe.fileno(), fcntl.fcntl(pipe, _F_GETPIPE_SZ))  # All that it holds.
        except BlockingIOError:
            return
        self._send("output", data, worker=worker, stream=stream)
        if not data:
            self._outputs.unregister(pipe)
            pipe.close()


def main() -> None:
    try:
        fork_guard()
        Agent().run()
    except (OSError, MemoryError) as error:
        if limit := explain_limit(error):
            sys.exit(limit)
        raise
    os._exit(0)
