"""Asking the user's script which hosts there are. It prints them as a hostfile would."""

import asyncio
import contextlib
import os
import shlex
import signal

from kungfu.cli._errors import LaunchError
from kungfu.cluster.hosts import MAX_HOSTFILE_BYTES, Host, parse_hostfile
from kungfu.cluster.membership import describe_status

# The script is killed, with all that it started, as soon as its parent's stdin closes. That holds
# even if the launcher gets SIGKILL.
_GUARD = """
exec 3<&0
(read -r _ <&3; kill -9 0) >/dev/null 2>&1 &
sh -c "$1" </dev/null 3<&-
status=$?
{ kill $!; wait $!; } 2>/dev/null
exit $status
"""


class DiscoveryError(LaunchError):
    """The script failed, or printed something other than hosts."""


class _ScriptOutput(asyncio.SubprocessProtocol):
    """Collects what the script prints, within limits."""

    def __init__(self) -> None:
        self.output = {1: bytearray(), 2: bytearray()}
        self.answered = asyncio.Event()
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output[fd] += data
        del self.output[2][:-1000]
        if len(self.output[1]) > MAX_HOSTFILE_BYTES:
            self.answered.set()

    def process_exited(self) -> None:
        self.answered.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def discover_hosts(script: str, slots: int, timeout: float) -> list[Host]:
    """Runs `script`, a file or a shell command, once. No hosts is a valid answer."""
    command = shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script
    guarded = "/bin/sh", "-c", _GUARD, "kungfu-discovery", command
    try:
        transport, run = await asyncio.get_running_loop().subprocess_exec(
            _ScriptOutput, *guarded, start_new_session=True
        )
    except OSError as error:
        raise DiscoveryError(f"cannot run the host discovery script: {error.strerror}") from error
    try:
        # Not wait_for, which can swallow a cancellation in Python 3.11.
        async with asyncio.timeout(timeout):
            await run.answered.wait()
    except TimeoutError:
        raise DiscoveryError(f"the host discovery script gave no answer in {timeout:g}s") from None
    finally:
        with contextlib.suppress(OSError):
            os.killpg(transport.get_pid(), signal.SIGKILL)
        with contextlib.closing(transport), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.0):  # A daemon that it started may hold the pipes.
                await run.closed.wait()
    if (status := transport.get_returncode()) and len(run.output[1]) <= MAX_HOSTFILE_BYTES:
        said = os.fsdecode(bytes(run.output[2])).strip()
        saying = f", saying: {said}" if said else ""
        raise DiscoveryError(f"the host discovery script {describe_status(status)}{saying}")
    try:
        return parse_hostfile(bytes(run.output[1]), "the host discovery script's output", slots)
    except ValueError as error:
        raise DiscoveryError(str(error)) from None
