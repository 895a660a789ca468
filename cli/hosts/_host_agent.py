"""One host as the supervisor sees it: its agent's state and its workers."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts._connection import LOCAL_COMMAND, AgentConnection, Message, as_bytes
from kungfu.cli.hosts._remote_shell import remote_command
from kungfu.cli.job._blame import Verdict, describe_status
from kungfu.cli.output._console import Stream
from kungfu.cli.output._rank_status import Sighting
from kungfu.cluster.hosts import Host
from kungfu.native.journal_file import LONG_RING, SHORT_RING

if TYPE_CHECKING:
    from kungfu.cli.hosts._supervisor import Supervisor

_PINGS_PER_TIMEOUT = 10
# A race in old versions of glibc. It strikes before the program runs, so a rerun is safe.
_LOADER_FAULT = b"Inconsistency detected by ld.so"
_LOADER_RERUNS = 3


@dataclass(eq=False)
class Worker:
    rank: int
    label: str
    arguments: Sequence[str]
    environment: dict[str, str] = field(repr=False)
    cpus: Sequence[int] = ()
    log_name: str | None = None
    """Where its log files do not carry its label."""
    status: int | None = None
    pid: int | None = None
    sighting: Sighting = field(default_factory=Sighting)
    reruns: int = 0
    stderr_opening: bytes = b""
    streams: dict[str, Stream] = field(default_factory=dict)


class Machine:
    def __init__(self, host: Host, remote: bool, supervisor: "Supervisor") -> None:
        self.host = host
        self.remote = remote
        self.facts: Message = {}
        """What the agent said of its host, once it has."""
        self.ready: Message = {}
        self.closed = False
        self.suspended = False
        self.is_asked_to_leave = False
        self.looks_awaited = 0
        self.connection = AgentConnection(self._on_message)
        self._supervisor = supervisor
        self._console = supervisor.console
        self.workers: dict[int, Worker] = {}
        self._asked_to_stop = False
        self._stopping = False
        self._chatter = b""
        self._pinging = True
        self._unanswered_pings = 0
        self._ping_timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        options = self._supervisor.options
        command = remote_command(self.host, options) if self.remote else LOCAL_COMMAND
        self._console.debug(f"starting the agent of {self.host.name}: {shlex.join(command)}")
        try:
            await self.connection.open(command, self.remote)
        except OSError as error:
            self.closed = True
            raise LaunchError(
                f"cannot run {command[0]} to reach {self.host.name}: {error.strerror}. Install "
                "it, name another remote shell with -rsh, or run kungfu-run -self on each host"
            ) from error

    def send(self, kind: str, **fields: Any) -> None:
        self.connection.send(kind, **fields)

    def start(self, number: int, worker: Worker) -> None:
        self.workers[number] = worker
        for name in ("stdout", "stderr"):
            if name not in worker.streams:
                worker.streams[name] = self._console.open_stream(
                    worker.label, name, worker.rank, worker.log_name
                )
        self.send(
            "start",
            worker=number,
            arguments=[as_bytes(word) for word in worker.arguments],
            environment={as_bytes(k): as_bytes(v) for k, v in worker.environment.items()},
            cpus=list(worker.cpus),
            ring=LONG_RING if self._supervisor.timeline else SHORT_RING,
        )

    def look(self) -> None:
        """Brings each worker's `sighting` up to date, once `looks_awaited` is 0."""
        if self.facts:
            self.looks_awaited += 1
            self.send("look")

    def stop(self, at_once: bool = False) -> None:
        self._asked_to_stop = True
        if self.facts:
            self.send("stop", at_once=at_once)
        else:
            self.connection.close()

    def abandon(self) -> None:
        if not self.closed:
            self._console.warn(f"{self.host.name} did not confirm that its processes ended")
            self.connection.close()

    def suspend(self) -> None:
        self._pinging = False
        self.send("suspend")

    def resume(self) -> None:
        self._pinging, self.suspended = True, False
        self.send("continue")

    def _on_message(self, message: Message) -> None:
        self._unanswered_pings = 0
        match message["kind"]:
            case "output":
                return self._on_output(self.workers[message["worker"]], message)
            case "chatter":
                return self._on_chatter(message["data"])
            case "journal":
                return self._on_journal(self.workers[message["worker"]], message)
            case "started":
                self.workers[message["worker"]].pid = message["pid"]
            case "looked":
                self.looks_awaited -= 1
            case "hello":
                self.facts = message
                if self._console.congested:
                    self.send("pause", paused=True)
                if self.remote:
                    self._ping()
            case "ready":
                self.ready = message
            case "not_ready":
                self._fail(f"on {self.host.name}, {message['reason']}", message["status"])
            case "exit":
                self._on_exit(message["worker"], message["status"])
            case "suspended":
                self.suspended = True
            case "sigterm":
                self.is_asked_to_leave = True
            case "stopping":
                self._stopping = True
                self._fail(f"the agent on {self.host.name} was stopped from outside")
            case "closed":
                self._on_closed(message["status"])
        self._supervisor.notify()

    def _fail(self, reason: str, status: int = 1) -> None:
        if not self._asked_to_stop:
            self._supervisor.abort(Verdict(status, reason))

    def _on_output(self, worker: Worker, message: Message) -> None:
        stream, data = worker.streams[message["stream"]], message["data"]
        if not data:
            return stream.end_line()
        stream.write(data)
        if message["stream"] == "stderr" and len(worker.stderr_opening) < len(_LOADER_FAULT):
            worker.stderr_opening += data[: len(_LOADER_FAULT)]

    def _on_journal(self, worker: Worker, look: Message) -> None:
        worker.sighting.update(look)
        if timeline := self._supervisor.timeline:
            timeline.add(look, worker.sighting.open_calls if look["is_last"] else [])

    def _on_chatter(self, data: bytes) -> None:
        self._chatter = (self._chatter + data)[-4096:]
        self._console.debug(f"{self.host.name}: {os.fsdecode(data).strip()}")

    def _on_exit(self, number: int, status: int) -> None:
        worker = self.workers[number]
        self._console.debug(f"{worker.label} {describe_status(status)}")
        loader_fault = status != 0 and worker.stderr_opening.startswith(_LOADER_FAULT)
        if loader_fault and worker.reruns < _LOADER_RERUNS and not self._stopping:
            worker.reruns += 1
            worker.stderr_opening = b""
            self._console.warn(f"the dynamic loader failed for {worker.label}; running it again")
            return self.start(number, worker)
        worker.status, sighting, worker.sighting = status, worker.sighting, Sighting()
        if self._supervisor.timeline and not status and not sighting.header:
            self._supervisor.timeline.note_unseen_worker()
        if not self._stopping:
            # A rank that ends in an exception has printed them itself.
            if (
                status
                and not sighting.header.get("has_printed")
                and (calls := sighting.last_calls())
            ):
                rank = sighting.header.get("rank")
                self._console.warn(f"the last calls of rank {rank}:\n{calls}")
            self._supervisor.ended.append(worker)
            self._supervisor.on_end(worker)

    def _on_closed(self, status: int | None) -> None:
        self.closed = True
        if self._ping_timer is not None:
            self._ping_timer.cancel()
        for worker in self.workers.values():
            for stream in worker.streams.values():
                stream.end_line()
        what = "the remote shell" if self.remote else "the agent"
        cause = f"{what} {'closed' if status is None else describe_status(status)}"
        if said := os.fsdecode(self._chatter).strip().replace("\r", ""):
            cause += f", saying:\n{said}"
        if self.facts or not self.remote:
            return self._fail(f"lost {self._describe()}: {cause}")
        login = shlex.join([*remote_command(self.host, self._supervisor.options)[:-1], "true"])
        self._fail(
            f"cannot start on {self.host.name}: {cause}\nThis must work without a prompt: {login}"
            "\nOr do without ssh: run the same command on every host, adding -self HOST."
        )

    def _describe(self) -> str:
        ranks = [str(worker.rank) for worker in self.workers.values() if worker.status is None]
        return self.host.name + (f" (rank {', rank '.join(ranks)})" if ranks else "")

    def _ping(self) -> None:
        """Counts pings, not time, so that a pause of this process is not held against a host."""
        timeout = self._supervisor.options.link_timeout
        if self._unanswered_pings >= _PINGS_PER_TIMEOUT:
            self._fail(f"lost {self._describe()}: no answer for {timeout:g}s")
            return self.connection.close()
        self._unanswered_pings += 1
        if self._pinging:
            self.send("ping", patience=timeout)
        self._ping_timer = asyncio.get_running_loop().call_later(
            timeout / _PINGS_PER_TIMEOUT, self._ping
        )
