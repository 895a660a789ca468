"""`-debug-port`: the memberships that this launcher has seen, in KungFu's JSON."""

import contextlib
import json
from typing import Any

from kungfu.cli._errors import LaunchError
from kungfu.cluster.config import ClusterConfig, Endpoint
from kungfu.cluster.membership import JobRecord
from kungfu.cluster.network.http import HttpRequest, HttpResponse, HttpServer

_VERSIONS_KEPT = 256


def as_config(places: list[tuple[str, int]], record: JobRecord, runner_port: int) -> ClusterConfig:
    """KungFu's config for workers at these hosts and ports."""
    hosts = dict.fromkeys([*(host.name for host in record.hosts), *(host for host, _ in places)])
    taken = set(places)
    runners = [
        Endpoint(host, next(p for p in range(runner_port, 0, -1) if (host, p) not in taken))
        for host in hosts
    ]
    return ClusterConfig(tuple(runners), tuple(Endpoint(*place) for place in places))


class DebugServer:
    """Serves the memberships that it is given."""

    def __init__(self, runner_port: int) -> None:
        self._runner_port = runner_port
        self._stages: dict[int, dict[str, Any]] = {}

    async def serve(self, stack: contextlib.AsyncExitStack, address: str, port: int) -> None:
        server = HttpServer(address, port, self._answer)
        try:
            await server.start()
        except OSError as error:
            raise LaunchError(
                f"cannot serve -debug-port {port}: {error.strerror}. Choose another"
            ) from error
        stack.push_async_callback(server.close)

    def note(self, record: JobRecord) -> None:
        if not record.ranked or record.version in self._stages:
            return
        config = as_config([(w.host, w.port) for w in record.ranked], record, self._runner_port)
        self._stages[record.version] = {
            "Version": record.version,
            "Progress": record.progress,
            "Cluster": json.loads(config.to_json()),
        }
        if len(self._stages) > _VERSIONS_KEPT:
            del self._stages[min(self._stages)]

    async def _answer(self, request: HttpRequest) -> HttpResponse:
        return HttpResponse(200, json.dumps(self._stages).encode() + b"\n", "application/json")
