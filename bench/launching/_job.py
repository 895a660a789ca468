"""A library's long-lived job, which runs one command at a time on all of its ranks."""

import contextlib
import hmac
import json
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, Self

from kungfu.bench._control import CONTROL_VARIABLE, ControlChannel, ControlMessage
from kungfu.bench.errors import BenchError
from kungfu.bench.launching._layout import HostLayout
from kungfu.bench.launching._libraries import Library
from kungfu.transport.addresses import family_of


class BenchJob:
    def __init__(
        self, library: Library, layout: HostLayout, timeout: float, stack: contextlib.ExitStack
    ) -> None:
        self.library, self.layout, self.timeout = library, layout, timeout
        self._channels: dict[int, ControlChannel] = {}
        self._token = secrets.token_hex(16)
        self._listening = stack.enter_context(contextlib.ExitStack())
        self.greetings: list[ControlMessage] = []
        control = ""
        if layout.is_leader:
            self._listener, address = _listen(layout, self._listening)
            control = json.dumps([self._token, *address])
        control = layout.team.share(control) if layout.team else control
        self.processes = library.launch(layout, library.program)
        self.processes.start(stack, {CONTROL_VARIABLE: control})
        stack.callback(self._disconnect_ranks)

    @classmethod
    @contextlib.contextmanager
    def running(
        cls, libraries: Sequence[Library], layout: HostLayout, timeout: float
    ) -> Iterator[list[Self]]:
        """Starts a job of each library, all at once. All of a team but its leader end here."""
        with contextlib.ExitStack() as stack:
            jobs = [cls(library, layout, timeout, stack) for library in libraries]
            if layout.team and not layout.is_leader:
                ended = layout.team.follow([job.processes.exits[0] for job in jobs], timeout)
                for job in sorted(jobs, key=lambda job: job.processes.exits[0] not in ended):
                    job.processes.wait(timeout)
                raise SystemExit(0)
            for job in jobs:
                job._accept_ranks()
            yield jobs
            for job in jobs:
                job._disconnect_ranks()
            for job in jobs:
                job.processes.wait(timeout)

    def _accept_ranks(self) -> None:
        deadline = time.monotonic() + self.timeout
        while len(self._channels) < self.layout.ranks:
            self._wait_for([self._listener], deadline, "start")
            channel = ControlChannel(self._listener.accept()[0])
            if (greeting := self._greeting(channel)) is None:
                channel.close()
                continue
            self._channels[greeting["rank"]] = channel
            if greeting["size"] != self.layout.ranks:
                raise self.processes.failure(
                    f"has size {greeting['size']}, not {self.layout.ranks}. "
                    "Check that its launcher and its library are of the same installation"
                )
            channel.connection.settimeout(self.timeout)
            self.version: str = greeting["version"]
            self.greetings.append(greeting)
        self.has_one_clock = len({each["clock"] for each in self.greetings}) == 1
        self._listening.close()

    def ask(self, what: str, do: str, **arguments: object) -> list[ControlMessage]:
        """Runs a command on every rank, and returns the replies. `what` names it in errors."""
        deadline = time.monotonic() + self.timeout
        for channel in self._channels.values():
            with contextlib.suppress(ConnectionError):  # reported below, when no reply comes
                channel.send({"do": do, **arguments})
        awaited = {channel.connection: rank for rank, channel in self._channels.items()}
        replies = {}
        while awaited:
            for connection in self._wait_for(list(awaited), deadline, f"finish {what}"):
                rank = awaited.pop(connection)
                if (reply := self._channels[rank].receive()) is None:
                    if self.layout.team and self.layout.team.job:  # No launcher will say more.
                        raise self.processes.failure(f"ended early, on rank {rank}")
                    raise self.processes.explain_early_end()
                if "wrong" in reply:
                    raise BenchError(f"wrong result of {what} on rank {rank}: {reply['wrong']}.")
                if "error" in reply:
                    raise BenchError(f"{what} failed on rank {rank}:\n{reply['error'].rstrip()}")
                replies[rank] = reply
        return [replies[rank] for rank in sorted(replies)]

    def _disconnect_ranks(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _greeting(self, channel: ControlChannel) -> ControlMessage | None:
        """Reads a connection's first message. None if it is not from a rank of this job."""
        channel.connection.settimeout(10)  # A rank greets as soon as it has connected.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
            greeting = channel.receive()
            if greeting and hmac.compare_digest(greeting["token"], self._token):
                return greeting
        return None

    def _wait_for(self, sockets: list[socket.socket], deadline: float, goal: str) -> list[Any]:
        events = wait([*sockets, *self.processes.exits], deadline - time.monotonic())
        if ready := [each for each in events if isinstance(each, socket.socket)]:
            return ready
        if events:
            raise self.processes.explain_early_end()
        raise self.processes.failure(
            f"did not {goal} within {self.timeout:g} s. If it is only slow, raise --timeout"
        )


def _listen(layout: HostLayout, stack: contextlib.ExitStack) -> tuple[socket.socket, list[object]]:
    if (host := layout.remote_facing_address) is not None:
        listener = socket.create_server((host, 0), family=family_of(host), backlog=socket.SOMAXCONN)
        return stack.enter_context(listener), list(listener.getsockname()[:2])
    # A path, unlike an abstract name, is reached from any network namespace. It holds 107 bytes.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 64 else "/tmp"
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kungfu-bench-", dir=parent))
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(f"{folder}/control")
    listener.listen(socket.SOMAXCONN)
    return listener, [listener.getsockname()]
