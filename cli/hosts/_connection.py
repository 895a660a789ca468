"""The channel to one host's agent: the command that opens it, and the launcher's end.

The command holds nothing of the job: the program, its environment and the secret follow on stdin.
"""

import asyncio
import contextlib
import functools
import os
import re
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

from kungfu.cli.agent import BOOTSTRAP, GREETING, FrameDecoder, agent_source, encode
from kungfu.cli.flags import LaunchOptions
from kungfu.cluster.hosts import Host
from kungfu.native.system_calls import die_with_parent

Message = dict[str, Any]

LOCAL_COMMAND = (sys.executable, "-ISc", BOOTSTRAP, "kungfu-agent")
# The launcher raises its own.
_USERS_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


def remote_command(host: Host, options: LaunchOptions) -> list[str]:
    command = list(options.remote_shell)
    if user := host.user or options.user:
        command += ["-l", user]
    if port := host.ssh_port or options.ssh_port:
        command += ["-p", str(port)]
    if options.identity_file:
        command += ["-i", options.identity_file]
    if os.path.basename(command[0]) == "ssh":
        # Nobody could answer a prompt, and a terminal would mangle the channel. For ssh the
        # first value of an option wins, so the user's own come first.
        command += ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
        # Our pings decide when a host is lost, and not a ServerAliveInterval in ssh's config.
        command += ["-o", "ServerAliveCountMax=1000000"]
    return [*command, host.public_address or host.name, _shell_command()]


def _shell_command() -> str:
    """Starts Python under sh, csh or fish. It prefers the one that runs the launcher."""
    python = sys.executable if re.fullmatch(r"[\w/.+@ -]+", sys.executable) else "python3"
    script = (
        f'for python in "{python}" python3 python; do command -v "$python" >/dev/null && '
        f'exec "$python" -ISc "{BOOTSTRAP}" kungfu-agent; done; '
        "echo python3 is not installed on this host >&2; exit 127"
    )
    return f"exec sh -c '{script}'"


class AgentConnection(asyncio.SubprocessProtocol):
    """Passes on the agent's messages, what ssh or a shell says as "stderr", and last "closed".

    Anything else on the channel is "garbled", and closes it.
    """

    def __init__(self, on_message: Callable[[Message], None]) -> None:
        self._on_message = on_message
        self._decoder = FrameDecoder()
        self._before_greeting: bytes | None = b""
        self._transport: asyncio.SubprocessTransport | None = None
        self._relays: dict[int, _RelayedConnection] = {}
        self._closed = False
        self.store_address: tuple[str, int] | None = None

    async def open(self, command: Sequence[str], is_remote: bool) -> None:
        launcher = os.getpid()

        def before_exec() -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, _USERS_FILE_LIMIT)
            if is_remote:
                die_with_parent(launcher)  # ssh would otherwise go on connecting.
                # A scheduler signals every process, and the workers need the channel to save.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)

        # In its own session, so that Ctrl-C reaches only us, and we stop things in order.
        await asyncio.get_running_loop().subprocess_exec(
            lambda: self, *command, start_new_session=True, preexec_fn=before_exec
        )
        self._write(agent_source(is_remote))

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        # Before the greeting, the bootstrap's buffer could swallow it.
        if self._before_greeting is None:
            self._write(encode(kind, data, **fields))

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for relay in self._relays.values():
            relay.deliver(b"")
        status = None
        if self._transport is not None:
            status = self._transport.get_returncode()
            if status is None:
                with contextlib.suppress(OSError):
                    os.killpg(self._transport.get_pid(), 9)
            for descriptor in range(3):
                if pipe := self._transport.get_pipe_transport(descriptor):
                    pipe.close()
        if self._transport is None or status is not None:
            self._finish()

    def _finish(self) -> None:
        status = None
        if self._transport is not None:
            status = self._transport.get_returncode()
            self._transport.close()
            self._transport = None
        self._on_message({"kind": "closed", "status": status})

    def _write(self, data: bytes) -> None:
        pipe = self._transport.get_pipe_transport(0) if self._transport else None
        if pipe is not None and not pipe.is_closing():
            cast(asyncio.WriteTransport, pipe).write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            return self._on_message({"kind": "stderr", "data": data})
        if self._before_greeting is not None:
            seen = self._before_greeting[-len(GREETING) :] + data
            _, greeted, data = seen.partition(GREETING)
            self._before_greeting = None if greeted else seen
        try:
            for message in self._decoder.feed(data):
                if message["kind"].startswith("relay"):
                    self._relay(message)
                else:
                    self._on_message(message)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self._on_message({"kind": "garbled", "error": repr(error)})
            self.close()

    def process_exited(self) -> None:
        if self._closed:
            return self._finish()
        # Its last messages may be unread, but a shared ssh connection can hold the pipes for ever.
        asyncio.get_running_loop().call_later(1.0, self.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def _relay(self, message: Message) -> None:
        number = message["number"]
        if message["kind"] == "relay_open":
            assert self.store_address is not None
            send = functools.partial(self.send, "relay", number=number)
            self._relays[number] = _RelayedConnection(self.store_address, send)
        else:
            self._relays[number].deliver(message["data"])
            if not message["data"]:
                del self._relays[number]


class _RelayedConnection(asyncio.Protocol):
    """A remote worker's connection to our store. In both directions, no data means the end."""

    def __init__(self, address: tuple[str, int], send: Callable[[bytes], None]) -> None:
        self._send = send
        self._incoming: asyncio.Queue[bytes] = asyncio.Queue()
        self.deliver = self._incoming.put_nowait
        self._task = asyncio.create_task(self._forward(address))

    async def _forward(self, address: tuple[str, int]) -> None:
        try:
            store, _ = await asyncio.get_running_loop().create_connection(lambda: self, *address)
        except OSError:
            return self._send(b"")
        with contextlib.closing(store):
            while (data := await self._incoming.get()) and not store.is_closing():
                store.write(data)

    def data_received(self, data: bytes) -> None:
        self._send(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._send(b"")
