"""One host as the launcher sees it: its agent's state and its workers."""

import asyncio
import functools
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kungfu.cli._errors import LaunchError
from kungfu.cli.agent import explain_limit, to_wire
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.hosts._connection import LOCAL_COMMAND, AgentConnection, Message, remote_command
from kungfu.cli.hosts._input import LauncherInput
from kungfu.cli.output import Console, RankStatus, WorkerStream
from kungfu.cluster.hosts import Host
from kungfu.cluster.membership import describe_status
from kungfu.native.formatting import name_ranks
from kungfu.native.journal_file import LONG_RING, SHORT_RING
from kungfu.native.timeline import Timeline

_PINGS_PER_TIMEOUT = 20
# A race in old versions of glibc. It strikes before the program runs, so a rerun is safe.
_LOADER_FAULT = b"Inconsistency detected by ld.so"
_LOADER_RERUNS = 3


@dataclass(eq=False)
class WorkerProcess:
    """A program to run on a host, and what is known of its run."""

    id: int
    label: str
    arguments: Sequence[str]
    environment: dict[str, str] = field(repr=False)
    cpus: Sequence[int] = ()
    log_name: str | None = None
    """Where its log files do not carry its label."""
    input: LauncherInput | None = None
    status: int | None = None
    was_waiting: bool = True
    """False if its journal shows that it did not end in a call to its peers."""
    pid: int | None = None
    journal: RankStatus = field(default_factory=RankStatus)
    reruns: int = 0
    stderr_opening: bytes = b""
    streams: dict[str, WorkerStream] = field(default_factory=dict)


class HostAgent:
    """The launcher's handle on one host's agent. It calls `on_change` with itself."""

    def __init__(
        self,
        host: Host,
        is_remote: bool,
        options: LaunchOptions,
        console: Console,
        timeline: Timeline | None,
        on_change: Callable[["HostAgent"], None],
    ) -> None:
        self.host = host
        self.is_remote = is_remote
        self.info: Message = {}
        """What the agent said of its host, once it has."""
        self.ready: Message = {}
        """Its answer to `prepare`, once it has come."""
        self.variables: dict[str, str] = {}
        """What all its workers get, as given to `prepare`."""
        self.failure: LaunchError | None = None
        self.is_essential = True
        """Whether its failure ends the job."""
        self.workers: dict[int, WorkerProcess] = {}
        self.exited: list[WorkerProcess] = []
        """The workers that ended by themselves, until `on_change` takes them."""
        self.closed = False
        self.suspended = False
        self.is_asked_to_leave = False
        self.is_preempted = False
        """Whether a SIGTERM from outside has stopped it."""
        self.reads_awaited = 0
        self.frozen: list[tuple[int, int, str, int]] | None = []
        """Its answer to `find_frozen`, once it has come."""
        self.connection = AgentConnection(self._on_message)
        self.send = self.connection.send
        self._options = options
        self._console = console
        self._timeline = timeline
        self._on_change = on_change
        self._asked_to_stop = False
        self._stopping = False
        self._stderr = b""
        self._pinging = True
        self._unanswered_pings = 0
        self._ping_timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        command = remote_command(self.host, self._options) if self.is_remote else LOCAL_COMMAND
        self._console.debug(f"starting the agent of {self.host.name}: {shlex.join(command)}")
        try:
            await self.connection.open(command, self.is_remote)
        except (OSError, RuntimeError) as error:
            self.closed = True
            if limit := explain_limit(error):
                raise LaunchError(f"cannot reach {self.host.name}: {limit}") from error
            if not isinstance(error, OSError):
                raise
            raise LaunchError(
                f"cannot run {command[0]} to reach {self.host.name}: {error.strerror}. Install "
                "it, name another remote shell with -rsh, or run kungfu-run -self on each host"
            ) from error

    def prepare(
        self,
        directory: str | None,
        variables: Mapping[str, str],
        addresses: Sequence[str] = (),
        ports: Sequence[int] = (),
        relay: str | None = None,
    ) -> None:
        """Has the host check that it can run the program with `variables`, and pick an address."""
        self.variables = dict(variables)
        self.send(
            "prepare",
            directory=None if directory is None else to_wire(directory),
            program=to_wire(self._options.arguments[0]),
            path=to_wire({**self.info["environment"], **variables}.get("PATH", os.defpath)),
            addresses=list(addresses),
            ports=list(ports),
            relay=relay,
            graces=[self._options.grace_period(is_preempted=each) for each in (False, True)],
        )

    def start(self, worker: WorkerProcess) -> None:
        self.workers[worker.id] = worker
        for name in ("stdout", "stderr"):
            if name not in worker.streams:
                stream = self._console.open_stream(worker.label, name, worker.id, worker.log_name)
                stream.shows_prompts = worker.input is not None
                worker.streams[name] = stream
        self.send(
            "start",
            worker=worker.id,
            arguments=[to_wire(word) for word in worker.arguments],
            environment={to_wire(k): to_wire(v) for k, v in worker.environment.items()},
            cpus=list(worker.cpus),
            has_input=worker.input is not None,
            ring=LONG_RING if self._timeline else SHORT_RING,
        )

    def read_journals(self) -> None:
        """Brings each worker's `journal` up to date, once `reads_awaited` is 0."""
        if self.info:
            self.reads_awaited += 1
            self.send("read_journals")

    def find_frozen(self) -> None:
        """Asks for `frozen`: the worker, id, state and CPU ticks of each process that is."""
        if self.info and self.frozen is not None:
            self.frozen = None
            self.send("find_frozen")

    def stop(self, *, at_once: bool = False, is_preempted: bool = False) -> None:
        self._asked_to_stop = True
        if self.info:
            self.send("stop", at_once=at_once, is_preempted=is_preempted)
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
            case "stderr":
                self._stderr = (self._stderr + message["data"])[-4096:]
                said = os.fsdecode(message["data"]).strip()
                return self._console.debug(f"{self.host.name}: {said}")
            case "journal":
                return self._on_journal(self.workers[message["worker"]], message)
            case "started":
                self.workers[message["worker"]].pid = message["pid"]
            case "not_started":
                self._on_not_started(self.workers[message["worker"]], message)
            case "wants_input":
                if source := self.workers[message["worker"]].input:
                    source.request(functools.partial(self.send, "input"))
            case "frozen":
                self.frozen = message["processes"]
            case "garbled":
                self._fail(
                    f"lost {self._describe()}: its channel is garbled ({message['error']}). Check "
                    "that nothing in its login, or in -rsh, writes to stdout in the background"
                )
            case "journals_read":
                self.reads_awaited -= 1
            case "hello":
                self.info = message
                if self._console.congested:
                    self.send("pause", paused=True)
                if self.is_remote:
                    self._ping()
            case "ready":
                self.ready = message
            case "not_ready":
                self._fail(f"on {self.host.name}, {message['reason']}", message["status"])
            case "exit":
                self._on_exit(self.workers[message["worker"]], message["status"])
            case "suspended":
                self.suspended = True
            case "sigterm":
                self.is_asked_to_leave = True
            case "stopping":
                self._stopping, self.is_preempted = True, message["is_preempted"]
                self._fail(f"the agent on {self.host.name} was stopped from outside")
            case "closed":
                self._on_closed(message["status"])
        self._on_change(self)

    def _fail(self, reason: str, status: int = 1) -> None:
        if not self._asked_to_stop and self.failure is None:
            self.failure = LaunchError(reason, status)

    def _on_not_started(self, worker: WorkerProcess, message: Message) -> None:
        reason = message["reason"]
        if message["is_limit"] and not self._options.is_elastic:
            return self._fail(f"cannot start rank {worker.id} on {self.host.name}: {reason}")
        worker.streams["stderr"].write(os.fsencode(f"cannot start the program: {reason}\n"))

    def _on_output(self, worker: WorkerProcess, message: Message) -> None:
        stream, data = worker.streams[message["stream"]], message["data"]
        if not data:
            return stream.end_line()
        stream.write(data)
        if message["stream"] == "stderr" and len(worker.stderr_opening) < len(_LOADER_FAULT):
            worker.stderr_opening += data[: len(_LOADER_FAULT)]

    def _on_journal(self, worker: WorkerProcess, look: Message) -> None:
        worker.journal.update(look)
        if self._timeline:
            self._timeline.add(look, worker.journal.open_calls if look["is_last"] else [])

    def _on_exit(self, worker: WorkerProcess, status: int) -> None:
        self._console.debug(f"{worker.label} {describe_status(status)}")
        loader_fault = status != 0 and worker.stderr_opening.startswith(_LOADER_FAULT)
        if loader_fault and worker.reruns < _LOADER_RERUNS and not self._stopping:
            worker.reruns += 1
            worker.stderr_opening = b""
            self._console.warn(f"the dynamic loader failed for {worker.label}; running it again")
            return self.start(worker)
        # An elastic job may run through any number of workers, so little is kept of each.
        worker.status, journal = status, worker.journal
        worker.journal, worker.environment = RankStatus(), {}
        worker.was_waiting = journal.may_be_waiting
        if self._timeline and not status and not journal.header:
            self._timeline.note_unseen_worker()
        if not self._stopping:
            # A rank that ends in an exception has printed them itself.
            if status and not journal.header.get("has_printed") and (calls := journal.last_calls()):
                rank = journal.header.get("rank")
                self._console.warn(f"the last calls of rank {rank}:\n{calls}")
            self.exited.append(worker)

    def _on_closed(self, status: int | None) -> None:
        self.closed = True
        if self._ping_timer is not None:
            self._ping_timer.cancel()
        for worker in self.workers.values():
            for stream in worker.streams.values():
                stream.end_line()
        what = "the remote shell" if self.is_remote else "the agent"
        cause = f"{what} {'closed' if status is None else describe_status(status)}"
        if said := os.fsdecode(self._stderr).strip().replace("\r", ""):
            cause += f", saying:\n{said}"
        if self.info or not self.is_remote:
            return self._fail(f"lost {self._describe()}: {cause}")
        login = shlex.join([*remote_command(self.host, self._options)[:-1], "true"])
        self._fail(
            f"cannot start on {self.host.name}: {cause}\nThis must work without a prompt: {login}"
            "\nOr do without ssh: run the same command on every host, adding -self HOST."
        )

    def _describe(self) -> str:
        ranks = [worker.id for worker in self.workers.values() if worker.status is None]
        are_ranks = ranks and not self._options.is_elastic
        return f"{self.host.name} ({name_ranks(ranks)})" if are_ranks else self.host.name

    def _ping(self) -> None:
        # Pings are counted, not time, so that a pause of this process is not held against a host.
        # ssh keeps its connection through an outage. TCP's pauses double meanwhile, so its first
        # packet afterwards may take as long again.
        timeout = 2 * self._options.link_timeout + 1
        interval = timeout / _PINGS_PER_TIMEOUT
        if self._unanswered_pings >= _PINGS_PER_TIMEOUT:
            self._fail(f"lost {self._describe()}: no answer for {timeout:g}s")
            return self.connection.close()
        self._unanswered_pings += 1
        if self._pinging:
            self.send("ping", timeout=timeout + interval)  # The agent counts from the last one.
        self._ping_timer = asyncio.get_running_loop().call_later(interval, self._ping)
