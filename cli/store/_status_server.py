"""A launcher's side of `kungfu-ctl status`.

The command puts a random token under `QUESTION_KEY`. Each launcher then reads its workers'
journals, and puts what it sees under the first `answer_key` of that token that is free.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import shlex
from collections import deque
from typing import Any

from kungfu.cli._errors import LaunchError
from kungfu.cli._supervisor import Supervisor
from kungfu.cli.store._client import StoreAccess, StoreClient
from kungfu.cli.store._local_jobs import announce
from kungfu.cluster import StoreError
from kungfu.cluster.stores import Store

QUESTION_KEY = "status/question"
_AGENT_SECONDS = 1.5
# A shared store is polled, so a job that nobody asks should ask it seldom.
_POLL_SECONDS = 0.5
_WORKERS_PER_ANSWER = 64
_NONE = type(None)
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["worker", "open_calls", "resumes", "bad_records"], (int,)),
    **dict.fromkeys(["rank", "size", "pid", "version"], (int, _NONE)),
    **dict.fromkeys(["is_stopped", "is_partial"], (bool,)),
    **dict.fromkeys(["host", "state"], (str,)),
    **dict.fromkeys(["call", "metrics"], (str, _NONE)),
    "seconds": (float,),
    "groups": (dict,),
}


def answer_key(token: bytes, number: int) -> str:
    return f"status/{token[:16].hex()}/{number}"


def parse_answer(answer: bytes) -> list[dict[str, Any]]:
    """The rows of one answer, with only the fields that this release knows."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        rows = [{key: row[key] for key in _TYPES if key in row} for row in json.loads(answer)]
        if all(map(_is_valid, rows)):
            return rows
    raise LaunchError(
        "a launcher's answer cannot be read. Use the kungfu-ctl of the launcher's release"
    )


def _is_valid(row: dict[str, Any]) -> bool:
    counts = [group[key] for group in row.get("groups", {}).values() for key in ("begun", "open")]
    return (
        {"worker", "state"} <= row.keys()
        and all(type(value) in _TYPES[key] for key, value in row.items())
        and all(type(count) is int and 0 <= count < 2**64 for count in counts)
    )


async def serve_status(
    stack: contextlib.AsyncExitStack, supervisor: Supervisor, access: StoreAccess
) -> None:
    """Lets `kungfu-ctl` find this launcher, and answers it until `stack` closes."""
    options = supervisor.options
    announcer = await announce(access, shlex.join(options.arguments), options.is_elastic)
    stack.callback(announcer.close)
    client = StoreClient(access, supervisor)
    stack.callback(client.close)
    stack.callback(supervisor.spawn(_answer_questions(supervisor, client)).cancel)


async def _answer_questions(supervisor: Supervisor, client: StoreClient) -> None:
    token: bytes | None = None
    answered: deque[bytes] = deque(maxlen=16)

    def next_token(store: Store) -> bytes | None:
        changed = store.wait({QUESTION_KEY: token}, 0 if store.persistent else 5)
        return changed.get(QUESTION_KEY, token)

    while True:
        with contextlib.suppress(StoreError):
            if (token := await client.run(next_token)) and token not in answered:
                answered.append(token)
                await client.run(functools.partial(_post, token, await _read_status(supervisor)))
                continue
        await asyncio.sleep(_POLL_SECONDS)


async def _read_status(supervisor: Supervisor) -> list[dict[str, Any]]:
    agents = [agent for agent in supervisor.agents if not agent.closed]
    for agent in agents:
        agent.read_journals()
    await supervisor.wait(lambda: not any(m.reads_awaited for m in agents), _AGENT_SECONDS)
    rows = []
    for agent in agents:
        for worker in agent.workers.values():
            row: dict[str, Any] = {"worker": worker.id, "host": agent.host.name, "pid": worker.pid}
            if worker.status is None:
                seen = {"state": "no answer"} if agent.reads_awaited else worker.journal.status()
                rows.append(row | seen)
            elif not supervisor.options.is_elastic:
                rows.append(row | {"state": "exited"})
    return rows


def _post(token: bytes, rows: list[dict[str, Any]], store: Store) -> None:
    keys = (answer_key(token, number) for number in itertools.count())
    for start in range(0, len(rows), _WORKERS_PER_ANSWER):
        answer = json.dumps(rows[start : start + _WORKERS_PER_ANSWER]).encode()
        while not store.compare_and_set(next(keys), None, answer):
            pass
