"""`-debug-port`: the memberships that this launcher has seen, in KungFu's JSON."""

import contextlib
import json
from typing import Any

from kungfu.cli._errors import LaunchError
from kungfu.cli.job._config_follower import as_config
from kungfu.cli.job._record_client import Link
from kungfu.cluster.membership import JobRecord
from kungfu.cluster.network import HttpRequest, HttpResponse, HttpServer

_VERSIONS_KEPT = 256


class DebugServer:
    def __init__(self) -> None:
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

    def follow(self, link: Link, runner_port: int) -> None:
        def note(record: JobRecord) -> None:
            if not record.ranked or record.version in self._stages:
                return
            config = as_config([(w.host, w.port) for w in record.ranked], record, runner_port)
            self._stages[record.version] = {
                "Version": record.version,
                "Progress": record.progress,
                "Cluster": json.loads(config.to_json()),
            }
            if len(self._stages) > _VERSIONS_KEPT:
                del self._stages[min(self._stages)]

        note(link.record)
        link.on_record.append(note)

    async def _answer(self, request: HttpRequest) -> HttpResponse:
        return HttpResponse(200, json.dumps(self._stages).encode() + b"\n", "application/json")
