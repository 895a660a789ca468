"""Reads Slurm's lists of nodes and tasks, and finds the address of a step's first node."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.environment._own_address import address_towards
from kungfu.cluster.environment._variables import Environ
from kungfu.transport.addresses import is_loopback, try_resolve


def expand_nodes(nodes: str) -> Iterator[str]:
    """The names in a list such as `gpu[01-03,7],rack[1-2]n[1-4]`, lazily."""
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        yield from _expand(pattern)


def _expand(pattern: str) -> Iterator[str]:
    match = re.fullmatch(r"([^\[]*)\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\](.*)", pattern)
    if match is None:
        yield pattern
        return
    prefix, spans, rest = match.groups()
    for span in spans.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            for suffix in _expand(rest):
                yield f"{prefix}{number:0{len(first)}}{suffix}"


def tasks_on_node(counts: str, node: int) -> int | None:
    """Reads a list such as `2(x3),1`: three nodes with two tasks, then one with one."""
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def first_node_address(environ: Environ, family: int) -> str:
    nodes = list(islice(expand_nodes(environ.get("SLURM_STEP_NODELIST", "")), 2))
    addresses = _addresses_of(nodes[0], family) if nodes else []
    if not addresses:
        raise ConfigurationError(
            f"Cannot find the address of the first node in SLURM_STEP_NODELIST "
            f"({environ.get('SLURM_STEP_NODELIST')!r}), by name or with scontrol. Set "
            "KUNGFU_RENDEZVOUS to tcp://ADDRESS:PORT of that node, or to file:///SHARED/FOLDER."
        )
    host = addresses[0]
    if is_loopback(host) and len(nodes) > 1:
        # We are the first node, and call ourselves 127.0.1.1. The others know us otherwise.
        host = address_towards(_addresses_of(nodes[1], family)) or host
    return host


def _addresses_of(node: str, family: int) -> list[str]:
    """Resolves a node by name, or else with scontrol, which costs the controller a query."""
    by_name = _lookup(node, family)
    if by_name and not is_loopback(by_name[0]):
        return by_name
    with suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "--oneliner", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, timeout=30, stdin=subprocess.DEVNULL)
        if match := re.search(rb"\bNodeAddr=(\S+)", shown.stdout):
            return _lookup(match[1].decode(), family) or by_name
    return by_name


def _lookup(name: str, family: int) -> list[str]:
    # Sorted, so that every node picks the same one: real addresses first, then IPv4 first.
    return sorted(try_resolve(name, family), key=lambda a: (is_loopback(a), ":" in a, a))
