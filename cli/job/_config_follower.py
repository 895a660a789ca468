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
from kungfu.cli.hosts import Supervisor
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
from kungfu.cluster.membership import (
    Assign,
    Event,
    JobRecord,
    RecordStore,
    RefusedError,
    Stop,
    decide,
)
from kungfu.cluster.network.http import HttpRequest, HttpResponse, HttpServer
from kungfu.cluster.stores import Store
from kungfu.transport.addresses import is_local, loopback, try_resolve

_POLL_INTERVAL = 0.1
_PAUSE_AFTER_ERROR = 0.5
_VERSIONS_KEPT = 256

Places = list[tuple[str, int]]


class ConfigFollower:
    """Runs what -config-server, -builtin-config-port and -debug-port ask for."""

    def __init__(self, spec: JobSpec, supervisor: Supervisor) -> None:
        self._spec = spec
        self._supervisor = supervisor
        self._options = supervisor.options
        self._server: ConfigServer | None = None
        self._url = self._options.config_url
        """The one to poll."""
        self._records: RecordClient | None = None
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
            raise LaunchError(
                f"cannot serve -debug-port {port}: {error.strerror}. Choose another"
            ) from error
        stack.push_async_callback(server.close)

    async def _serve_own(self, stack: contextlib.AsyncExitStack) -> None:
        options, spec = self._options, self._spec
        addresses = [spec.serve_at[0]] if spec.serve_at else [loopback(options.family)]
        if options.started_on_each_host:
            addresses = spec.own_targets[0].addresses
        url = urlsplit(self._url or "")
        if url.scheme == "http" and url.port == options.config_port:
            named = await self._supervisor.run_in_thread(
                lambda: try_resolve(url.hostname or "", options.family)
            )
            others = {a for target in spec.targets if not target.is_ours for a in target.addresses}
            if own := [a for a in named if is_local(a) and a not in others]:
                addresses, self._url = own, None
        server = self._server = ConfigServer(
            addresses[0],
            options.config_port,
            secret=spec.secret,
            check=self._check,
            on_change=self._on_write,
        )
        try:
            await server.start()
        except ConfigServerError as error:
            raise LaunchError(f"{error} Choose another -builtin-config-port") from error
        stack.push_async_callback(server.close)
        options.config_url = options.config_url or server.url
        self._supervisor.console.info(f"serving {server.url}")

    def follow(self, stack: contextlib.AsyncExitStack, records: RecordClient) -> None:
        self._records = records
        if self._options.debug_port:
            self._note_version(records.record)
            records.on_record.append(self._note_version)
        if self._server is not None:
            stack.callback(self._supervisor.spawn(self._follow_own(self._server, records)).cancel)
        if self._options.config_url:
            client = StoreClient(self._spec.access, self._supervisor)
            stack.callback(client.close)
            stack.callback(self._supervisor.spawn(self._poll(client, records)).cancel)

    def _note_version(self, record: JobRecord) -> None:
        if not record.ranked or record.version in self._versions:
            return
        config = self._config([(worker.host, worker.port) for worker in record.ranked], record)
        self._versions[record.version] = {
            "Version": record.version,
            "Progress": record.progress,
            "Cluster": json.loads(config.to_json()),
        }
        if len(self._versions) > _VERSIONS_KEPT:
            del self._versions[min(self._versions)]

    def _check(self, config: ClusterConfig) -> None:
        if self._records is not None:
            decide(self._records.record, [_request(self._places(config))], time.time())

    def _on_write(self, config: ClusterConfig | None) -> None:
        self._unserved = config is not None
        self._supervisor.notify()

    async def _follow_own(self, server: ConfigServer, records: RecordClient) -> None:
        last: JobRecord | None = None
        given: Places | None = None
        while True:
            await self._supervisor.wait(
                lambda: records.is_settled and (self._unserved or records.record is not last)  # noqa: B023
            )
            last = record = records.record
            if not self._addresses.keys() >= {host.name for host in record.hosts}:
                with contextlib.suppress(LaunchError):  # The job was aborted.
                    await self._supervisor.run_in_thread(lambda: self._look_up(records.record))
            places = None if server.config is None else self._places(server.config)
            if not record.has_begun:
                await asyncio.sleep(_POLL_INTERVAL)
            elif places is not None and (self._unserved or places != given):
                self._unserved, given = False, places
                self._warn_of(_absent_hosts(places, record))
                records.send(_request(places))
            elif (wanted := _wanted(record)) and record.request and wanted != places:
                server.config = self._config(wanted, record)
                given = self._places(server.config)

    async def _poll(self, client: StoreClient, records: RecordClient) -> None:
        if self._url is None:
            # Other launchers may have our server's URL, and must leave it to us.
            claim = json.dumps([records.launcher, None]).encode()
            client.submit(lambda store: store.set(_reader_key(records.record), claim))
            return
        source, said = ConfigSource(self._url, secret=self._spec.secret), ""
        while records.record.outcome is None:
            complaint = ""
            try:
                self._warn_of(await client.run(lambda store: self._read(store, source, records)))
            except (ConfigurationError, ConfigServerError, RefusedError) as error:
                complaint = f"{error} The job keeps its workers"
            except StoreError:
                pass  # The record client reports that.
            if complaint != said:
                self._warn_of(complaint)
            said = complaint
            await asyncio.sleep(_PAUSE_AFTER_ERROR if complaint else _POLL_INTERVAL)

    def _read(self, store: Store, source: ConfigSource, records: RecordClient) -> str:
        """Reads the config once, and acts on it. Blocks, and may return a warning.

        One launcher reads for all, lest a slow one undo a newer config. The store holds its name
        and the config that it last saw, for whoever takes over.
        """
        key, record_store = _reader_key(records.record), RecordStore(store)
        raw, record = store.get(key), records.record
        reader, seen = json.loads(raw or b"[null, null]")

        def note(places: Places | None) -> bool:
            digest = seen if places is None else _digest(places)
            return store.compare_and_set(key, raw, json.dumps([records.launcher, digest]).encode())

        if reader != records.launcher:
            if reader not in record.launchers and records.launcher in record.launchers:
                note(None)
            return ""
        if not record.has_begun or record.is_closing:
            return ""
        self._look_up(record)
        config = source.read()
        places = None if config is None else self._places(config)
        if places is not None and _digest(places) != seen:
            records.adopt_from_thread(record_store.apply(_request(places)))
            note(places)
            return _absent_hosts(places, record)
        is_server = not source.url.lower().startswith("file:")
        if is_server and record.request and _wanted(record) not in ([], places):
            latest = record_store.read() or record
            if (wanted := _wanted(latest)) and wanted != places:
                source.write(self._config(wanted, latest))
                note(wanted)
        return ""

    def _look_up(self, record: JobRecord) -> None:
        """Resolves the record's host names, since a config has addresses. Blocks."""
        names = dict.fromkeys(host.name for host in record.hosts)
        new = {n: try_resolve(n, self._options.family) for n in names if n not in self._addresses}
        self._addresses = self._addresses | new

    def _places(self, config: ClusterConfig) -> Places:
        known = self._addresses
        names = {a: name for name in known for a in known[name]} | {name: name for name in known}
        return [(names.get(host, host), port) for host, port in config.workers]

    def _config(self, places: Places, record: JobRecord) -> ClusterConfig:
        hosts = dict.fromkeys([*(host.name for host in record.hosts), *(h for h, _ in places)])
        taken, ports = set(places), range(self._spec.port, 0, -1)
        runners = [Endpoint(h, next(p for p in ports if (h, p) not in taken)) for h in hosts]
        return ClusterConfig(tuple(runners), tuple(Endpoint(*place) for place in places))

    def _warn_of(self, text: str) -> None:
        if text:
            self._supervisor.console.warn(text)


def _request(places: Places) -> Event:
    return Assign(places) if places else Stop()


def _wanted(record: JobRecord) -> Places:
    if record.places is not None:
        return record.places
    staying = [worker for worker in (*record.ranked, *record.joiners) if not worker.is_leaving]
    return list(dict.fromkeys((worker.host, worker.port) for worker in staying))


def _absent_hosts(places: Places, record: JobRecord) -> str:
    absent = sorted({host for host, _ in places} - {host.name for host in record.hosts})
    return f"the config's workers on {', '.join(absent)} wait for a launcher there" * bool(absent)


def _digest(places: Places) -> str:
    return hashlib.sha256(json.dumps(places).encode()).hexdigest()


def _reader_key(record: JobRecord) -> str:
    return f"launchers/{record.token}/config"
