"""How `kungfu-ctl` finds the jobs that a user runs on this machine, and their secrets.

A launcher listens on an abstract Unix socket, and tells its own user how to reach the job's store.
Nothing is written to disk, so nothing is left behind.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import socket
from typing import NamedTuple

from kungfu.cli.store._client import StoreAccess
from kungfu.cluster.network import is_other_user
from kungfu.native.formatting import printable

_FORMAT = 1
_ANSWER_TIMEOUT = 5.0
_LONGEST_ANSWER = 1 << 20


class LocalJob(NamedTuple):
    """A job as one launcher runs it. Several launchers of a job have the same `access`."""

    pid: int
    job_id: str
    program: str = ""
    access: StoreAccess | None = None
    """None if the launcher does not answer, as after Ctrl-Z."""
    is_elastic: bool = True


def _prefix() -> str:
    scope = hashlib.sha256(os.fsencode(os.environ.get("KUNGFU_CTL_SCOPE", ""))).hexdigest()
    return f"kungfu-ctl/{os.geteuid()}/{scope[:8]}/"


async def announce(access: StoreAccess, program: str, is_elastic: bool) -> asyncio.Server:
    """Lets `find_local_jobs` find this launcher, until the server is closed."""
    facts = [_FORMAT, program[:1000], is_elastic, access.url, access.secret.hex()]
    answer = json.dumps(facts).encode()

    class Announcer(asyncio.Protocol):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            assert isinstance(transport, asyncio.WriteTransport)
            if not is_other_user(transport.get_extra_info("socket")):
                transport.write(answer)
            transport.close()

    # Containers that share a network may use the same process id.
    name = f"\0{_prefix()}{os.getpid()}.{os.urandom(2).hex()}/{access.job_id}"
    return await asyncio.get_running_loop().create_unix_server(Announcer, name)


def find_local_jobs(job_id: str | None, pid: int | None) -> list[LocalJob]:
    with open("/proc/net/unix", errors="replace") as table:
        pattern = rf" @({_prefix()}(\d+)\.[0-9a-f]+/(\S+))$"
        listed = sorted(set(re.findall(pattern, table.read(), re.MULTILINE)))
    wanted = [
        (name, LocalJob(int(number), its_id))
        for name, number, its_id in listed
        if job_id in (None, its_id) and pid in (None, int(number))
    ]
    return [job for entry in wanted if (job := _ask(*entry))]


def _ask(name: str, job: LocalJob) -> LocalJob | None:
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
        connection.settimeout(_ANSWER_TIMEOUT)
        connection.connect(f"\0{name}")
        if is_other_user(connection):  # Anybody may take any name.
            return None
        try:
            with connection.makefile("rb") as file:
                return parse_announcement(file.read(_LONGEST_ANSWER), job)
        except TimeoutError:
            return job
    return None


def parse_announcement(answer: bytes, job: LocalJob) -> LocalJob | None:
    """Completes `job`. Gives None for an answer of another format."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(answer):
            case [version, str(program), bool(is_elastic), str(url), str(secret)]:
                if version == _FORMAT:
                    access = StoreAccess(url, job.job_id, bytes.fromhex(secret))
                    return LocalJob(job.pid, job.job_id, printable(program), access, is_elastic)
    return None
