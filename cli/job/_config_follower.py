"""KungFu's cluster config as a source of changes, and as a view of them.

A config is a request at the moment that it changes. When the job changes for another reason, a
server's config is rewritten to match, so that putting the old one back is a change too.
"""

import asyncio
import contextlib
import hashlib
import json
import time
from typing import Any
from urllib.parse import urlsplit

from kungfu.cli._errors import LaunchError
from kungfu.cli._supervisor import Supervisor
from kungfu.cli.job._record_client import RecordClient
from kungfu.cli.job._spec import JobSpec
from kungfu.cli.store import StoreClient
from kungfu.cluster import ConfigurationError, StoreError
from kungfu.cluster.config import (
    ClusterConfig,
    ConfigServer,
    ConfigServerError,
    ConfigSource,
    Endpoint,
)
from kungfu.cluster.membership import Assign, JobRecord, RecordStore, RefusedError, Stop, decide
from kungfu.cluster.network.http import HttpRequest, HttpResponse, HttpServer
from kungfu.cluster.stores import Store
from kungfu.transport.addresses import is_local, loopback, try_resolve

_POLL_INTERVAL = 0.1
_PAUSE_AFTER_ERROR = 0.5
_VERSIONS_KEPT = 256

Endpoints = list[tuple[str, int]]


class ConfigFollower:
    """Runs what -config-server, -builtin-config-port and -debug-port ask for."""

    def __init__(self, spec: JobSpec, supervisor: Supervisor) -> None:
        self._spec = spec
        self._supervisor = supervisor
        self._options = supervisor.options
        self._server: ConfigServer | None = None
        self._url = self._options.config_url
        """The one to poll."""
        self._record_client: RecordClient | None = None
        self._versions: dict[int, dict[str, Any]] = {}
        """The memberships that this launcher has seen, in KungFu's JSON, for -debug-port."""
        self._addresses: dict[str, list[str]] = {}
        self._unserved = False
        """Whether the built-in server holds a config that the job has not been given."""

    async def serve(self, stack: contextlib.AsyncExitStack) -> None:
        """Starts the servers before any worker, so that a taken port or wrong secret stops none."""
        if self._options.debug_port:
            await self._serve_versions(stack, self._options.debug_port)
        if self._options.config_port:
            await self._serve_own(stack)
        if self._url:
            source = ConfigSource(self._url, secret=self._spec.secret)
            try:
                await self._supervisor.run_in_thread(source.check_secret)
            except ConfigurationError as error:
                raise LaunchError(str(error)) from error

    async def _serve_versions(self, stack: contextlib.AsyncExitStack, port: int) -> None:
        async def answer(request: HttpRequest) -> HttpResponse:
            body = json.dumps(self._versions).encode() + b"\n"
            return HttpResponse(200, body, "application/json")

        server = HttpServer(loopback(self._options.family), port, answer)
        try:
            await server.start()
        except OSError as error:
            reason = f"cannot serve -debug-port {port}: {error.strerror}. Choose another"
            raise LaunchError(reason) from error
        stack.push_async_callback(server.close)

    async def _serve_own(self, stack: contextlib.AsyncExitStack) -> None:
        options, spec = self._options, self._spec
        addresses = [spec.serve_at[0]] if spec.serve_at else [loopback(options.family)]
        if options.started_on_each_host:
            addresses = spec.own_hosts[0].addresses
        url = urlsplit(self._url or "")
        if url.scheme == "http" and url.port == options.config_port:
            named = await self._supervisor.run_in_thread(
                lambda: try_resolve(url.hostname or "", options.family)
            )
            others = {a for placed in spec.hosts if not placed.is_ours for a in placed.addresses}
            if own := [a for a in named if is_local(a) and a not in others]:
                addresses, self._url = own, None
        host, port = addresses[0], options.config_port
        server = self._server = ConfigServer(
            host, port, secret=spec.secret, check=self._check, on_change=self._on_write
        )
        try:
            await server.start()
        except ConfigServerError as error:
            raise LaunchError(f"{error} Choose another -builtin-config-port") from error
        stack.push_async_callback(server.close)
        options.config_url = options.config_url or server.url
        self._supervisor.console.info(f"serving {server.url}")

    def follow(self, stack: contextlib.AsyncExitStack, record_client: RecordClient) -> None:
        self._record_client = record_client
        if self._options.debug_port:
            self._note_version(record_client.record)
            record_client.on_record.append(self._note_version)
        if self._server is not None:
            following = self._supervisor.spawn(self._follow_own(self._server, record_client))
            stack.callback(following.cancel)
        if self._options.config_url:
            client = StoreClient(self._spec.access, self._supervisor)
            stack.callback(client.close)
            stack.callback(self._supervisor.spawn(self._poll(client, record_client)).cancel)

    def _note_version(self, record: JobRecord) -> None:
        if not record.live_members or record.version in self._versions:
            return
        config = self._config([(each.host, each.port) for each in record.live_members], record)
        self._versions[record.version] = {
            "Version": record.version,
            "Progress": record.progress,
            "Cluster": json.loads(config.to_json()),
        }
        if len(self._versions) > _VERSIONS_KEPT:
            del self._versions[min(self._versions)]

    def _check(self, config: ClusterConfig) -> None:
        if self._record_client is not None:
            decide(self._record_client.record, [_request(self._endpoints(config))], time.time())

    def _on_write(self, config: ClusterConfig | None) -> None:
        self._unserved = config is not None
        self._supervisor.notify()

    async def _follow_own(self, server: ConfigServer, client: RecordClient) -> None:
        last: JobRecord | None = None
        given: Endpoints | None = None
        while True:
            await self._supervisor.wait(
                lambda: client.is_settled and (self._unserved or client.record is not last)  # noqa: B023
            )
            last = record = client.record
            if not self._addresses.keys() >= {host.name for host in record.hosts}:
                with contextlib.suppress(LaunchError):  # The job was aborted.
                    await self._supervisor.run_in_thread(lambda: self._look_up(client.record))
            endpoints = None if server.config is None else self._endpoints(server.config)
            if not record.has_begun:
                await asyncio.sleep(_POLL_INTERVAL)
            elif endpoints is not None and (self._unserved or endpoints != given):
                self._unserved, given = False, endpoints
                self._warn_of(_absent_hosts(endpoints, record))
                client.send(_request(endpoints))
            elif (wanted := _wanted(record)) and record.request and wanted != endpoints:
                server.config = self._config(wanted, record)
                given = self._endpoints(server.config)

    async def _poll(self, client: StoreClient, record_client: RecordClient) -> None:
        if self._url is None:
            # Other launchers may have our server's URL, and must leave it to us.
            claim = json.dumps([record_client.launcher, None]).encode()
            client.submit(lambda store: store.set(_reader_key(record_client.record), claim))
            return
        source, said = ConfigSource(self._url, secret=self._spec.secret), ""
        while record_client.record.outcome is None:
            complaint = ""
            try:
                warning = await client.run(lambda store: self._read(store, source, record_client))
                self._warn_of(warning)
            except (ConfigurationError, ConfigServerError, RefusedError) as error:
                complaint = f"{error} The job keeps its workers"
            except StoreError:
                pass  # The record client reports that.
            if complaint != said:
                self._warn_of(complaint)
            said = complaint
            await asyncio.sleep(_PAUSE_AFTER_ERROR if complaint else _POLL_INTERVAL)

    def _read(self, store: Store, source: ConfigSource, client: RecordClient) -> str:
        """Reads the config once, and acts on it. Blocks, and may return a warning.

        One launcher reads for all, lest a slow one undo a newer config. The store holds its name
        and the config that it last saw, for whoever takes over.
        """
        key, record_store = _reader_key(client.record), RecordStore(store)
        raw, record = store.get(key), client.record
        reader, seen = json.loads(raw or b"[null, null]")

        def note(endpoints: Endpoints | None) -> bool:
            digest = seen if endpoints is None else _digest(endpoints)
            return store.compare_and_set(key, raw, json.dumps([client.launcher, digest]).encode())

        if reader != client.launcher:
            if reader not in record.launchers and client.launcher in record.launchers:
                note(None)
            return ""
        if not record.has_begun or record.is_closing:
            return ""
        self._look_up(record)
        config = source.read()
        endpoints = None if config is None else self._endpoints(config)
        if endpoints is not None and _digest(endpoints) != seen:
            if source.read() != config:  # Plain HTTP would deliver a damaged one.
                return ""
            client.adopt_from_thread(record_store.apply(_request(endpoints)))
            note(endpoints)
            return _absent_hosts(endpoints, record)
        is_server = not source.url.lower().startswith("file:")
        if is_server and record.request and _wanted(record) not in ([], endpoints):
            latest = record_store.read() or record
            if (wanted := _wanted(latest)) and wanted != endpoints:
                source.write(self._config(wanted, latest))
                note(wanted)
        return ""

    def _look_up(self, record: JobRecord) -> None:
        """Resolves the record's host names, since a config has addresses. Blocks."""
        names = dict.fromkeys(host.name for host in record.hosts)
        new = {n: try_resolve(n, self._options.family) for n in names if n not in self._addresses}
        self._addresses = self._addresses | new

    def _endpoints(self, config: ClusterConfig) -> Endpoints:
        known = self._addresses
        names = {a: name for name in known for a in known[name]} | {name: name for name in known}
        return [(names.get(host, host), port) for host, port in config.workers]

    def _config(self, endpoints: Endpoints, record: JobRecord) -> ClusterConfig:
        hosts = dict.fromkeys([*(host.name for host in record.hosts), *(h for h, _ in endpoints)])
        taken, ports = set(endpoints), range(self._spec.port, 0, -1)
        runners = [Endpoint(h, next(p for p in ports if (h, p) not in taken)) for h in hosts]
        return ClusterConfig(tuple(runners), tuple(Endpoint(*place) for place in endpoints))

    def _warn_of(self, text: str) -> None:
        if text:
            self._supervisor.console.warn(text)


def _request(endpoints: Endpoints) -> Assign | Stop:
    return Assign(endpoints) if endpoints else Stop()


def _wanted(record: JobRecord) -> Endpoints:
    if record.endpoints is not None:
        return record.endpoints
    return list(dict.fromkeys((worker.host, worker.port) for worker in record.staying))


def _absent_hosts(endpoints: Endpoints, record: JobRecord) -> str:
    absent = sorted({host for host, _ in endpoints} - {host.name for host in record.hosts})
    return f"the config's workers on {', '.join(absent)} wait for a launcher there" * bool(absent)


def _digest(endpoints: Endpoints) -> str:
    return hashlib.sha256(json.dumps(endpoints).encode()).hexdigest()


def _reader_key(record: JobRecord) -> str:
    return f"launchers/{record.token}/config"
