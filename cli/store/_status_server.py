"""A launcher's side of `kungfu-ctl status`.

The command puts a random word under `QUESTION`. Each launcher then looks at its workers' journals,
and puts what it sees under the first `answer_key` of that word that is free.
"""

import asyncio
import contextlib
import itertools
import json
import shlex
from collections import deque
from typing import Any

from kungfu.cli.hosts._host_agent import Machine
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.store._client import StoreClient
from kungfu.cli.store._local_jobs import Access, announce
from kungfu.cluster import StoreError
from kungfu.cluster.stores import Store

QUESTION = "status/question"
_AGENT_SECONDS = 1.5
# A shared store is polled, so a job that nobody asks should ask it seldom.
_POLL_SECONDS = 0.5
_WORKERS_PER_ANSWER = 64


def answer_key(word: bytes, number: int) -> str:
    return f"status/{word[:16].hex()}/{number}"


async def open_desk(
    stack: contextlib.AsyncExitStack, supervisor: Supervisor, access: Access
) -> None:
    """Lets `kungfu-ctl` find this launcher, and answers it until `stack` closes."""
    options = supervisor.options
    stack.callback(
        (await announce(access, shlex.join(options.arguments), options.is_elastic)).close
    )
    client = StoreClient(*access, supervisor)
    stack.callback(client.close)
    stack.callback(supervisor.spawn(_answer_questions(supervisor, client)).cancel)


async def _answer_questions(supervisor: Supervisor, client: StoreClient) -> None:
    word: bytes | None = None
    answered: deque[bytes] = deque(maxlen=16)

    def next_word(store: Store) -> bytes | None:
        changed = store.wait({QUESTION: word}, 0 if store.persistent else 5)
        return changed.get(QUESTION, word)

    while True:
        with contextlib.suppress(StoreError):
            if (word := await client.submit(next_word)) and word not in answered:
                answered.append(word)
                await _post(client, word, await _look(supervisor))
                continue
        await asyncio.sleep(_POLL_SECONDS)


async def _look(supervisor: Supervisor) -> list[dict[str, Any]]:
    machines = [machine for machine in supervisor.machines if not machine.closed]
    for machine in machines:
        machine.look()
    await supervisor.wait(lambda: not any(m.looks_awaited for m in machines), _AGENT_SECONDS)
    return [row for machine in machines for row in _describe(machine, supervisor)]


def _describe(machine: Machine, supervisor: Supervisor) -> list[dict[str, Any]]:
    rows = []
    for worker in machine.workers.values():
        row: dict[str, Any] = {"worker": worker.rank, "host": machine.host.name, "pid": worker.pid}
        if not supervisor.options.is_elastic:
            row |= {"rank": worker.rank, "size": supervisor.options.size}
        if worker.status is None:
            seen = {"state": "no answer"} if machine.looks_awaited else worker.sighting.status()
            rows.append(row | seen)
        elif not supervisor.options.is_elastic:
            rows.append(row | {"state": "exited"})
    return rows


async def _post(client: StoreClient, word: bytes, rows: list[dict[str, Any]]) -> None:
    def post(store: Store) -> None:
        keys = (answer_key(word, number) for number in itertools.count())
        for start in range(0, len(rows), _WORKERS_PER_ANSWER):
            answer = json.dumps(rows[start : start + _WORKERS_PER_ANSWER]).encode()
            while not store.compare_and_set(next(keys), None, answer):
                pass

    await client.submit(post)
