"""Telling the user of workers that hold up a job from outside any call."""

import asyncio
import os
from collections import defaultdict

from kungfu.cli._supervisor import Supervisor
from kungfu.cli.hosts import HostAgent
from kungfu.cli.job._record_client import RecordClient
from kungfu.cluster import ConfigurationError
from kungfu.cluster.environment import Settings
from kungfu.native.formatting import name_ranks

_LOOKS_PER_WARNING = 5
_ANSWER_SECONDS = 1.0


async def find_frozen(supervisor: Supervisor) -> list[HostAgent]:
    """Asks each agent for its frozen processes. Returns all that were asked."""
    agents = [agent for agent in supervisor.agents if agent.info and not agent.closed]
    for agent in agents:
        agent.find_frozen()
    await supervisor.wait(lambda: all(a.frozen is not None for a in agents), _ANSWER_SECONDS)
    return agents


async def stopped_workers(supervisor: Supervisor) -> dict[int, str]:
    """The state of each worker that a signal or a debugger has stopped."""
    found = [process for agent in await find_frozen(supervisor) for process in agent.frozen or ()]
    return {worker: state for worker, _, state, _ in found if state.startswith("stopped")}


async def report_stalls(supervisor: Supervisor, client: RecordClient) -> None:
    """Says once what has not changed for the stall warning's time. It stops nothing.

    A frozen worker is only named, since it may be in a debugger.
    Looks are counted, not time, so that a suspension of the whole job is not held against it.
    """
    limit, console = _stall_warning(supervisor), supervisor.console
    ages: dict[object, int] = {}
    while True:
        await asyncio.sleep(max(limit / _LOOKS_PER_WARNING, 0.05))
        agents, record = await find_frozen(supervisor), client.record
        facts: dict[object, str] = {}
        for agent in agents:
            if agent.frozen is None:
                facts[agent] = f"the agent on {agent.host.name} has not answered for {limit:g}s"
            for worker, pid, state, ticks in agent.frozen or ():
                name = f"rank {worker} on {agent.host.name}"
                facts[pid, agent, ticks] = (
                    f"{record.workers.get(worker) or name} has been {state} for {limit:g}s, and "
                    f"the job waits for it. Continue or kill its process {pid}"
                )
        is_ending = bool(record.exits and record.first_failed is None) or record.is_closing
        keys = [*facts, *["ending"] * is_ending]
        ages = {key: ages.get(key, -1) + 1 for key in keys}
        for key, fact in facts.items():
            if ages[key] == _LOOKS_PER_WARNING:
                console.warn(fact)
        if ages.get("ending") == _LOOKS_PER_WARNING:
            for line in await _describe_running(supervisor, agents):
                console.info(f"{limit:g}s after a worker finished, {line}")


async def _describe_running(supervisor: Supervisor, agents: list[HostAgent]) -> list[str]:
    """Where the workers are that are not frozen. They may be working, or deadlocked."""
    for agent in agents:
        agent.read_journals()
    await supervisor.wait(lambda: not any(a.reads_awaited for a in agents), _ANSWER_SECONDS)
    ranks = defaultdict(list)
    for agent in agents:
        frozen = {worker for worker, *_ in agent.frozen or ()}
        for worker in agent.workers.values():
            if worker.status is None and worker.id not in frozen:
                status = worker.journal.status()
                place = f" ({status['state']})" if "rank" in status else ""
                ranks[place].append(status.get("rank", worker.id))
    return [f"the job waits for {name_ranks(found)}{place}" for place, found in ranks.items()]


def _stall_warning(supervisor: Supervisor) -> float:
    """The same as the workers'."""
    options = supervisor.options
    environ = os.environ | dict(options.exports)
    try:
        settings = Settings.from_environ({k: v for k, v in environ.items() if "STALL" in k})
    except ConfigurationError:  # The workers say what is wrong with it.
        settings = Settings()
    return options.stall_warning or settings.stall_warning
