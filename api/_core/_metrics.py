"""Serves this process's Prometheus metrics, on a thread of their own that outlasts resizes."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, UnknownMetricFamily

from kungfu._core._loop import LoopThread
from kungfu.cluster.environment import Job
from kungfu.cluster.network.http import HttpRequest, HttpResponse, HttpServer
from kungfu.native import Journal
from kungfu.transport import Router
from kungfu.transport.routing import stats_of

logger = logging.getLogger("kungfu")

# KungFu's workers have ports from 10000, and serve their metrics 10000 higher.
_FIRST_WORKER_PORT = _PORT_OFFSET = 10000
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Freeing a parent's loop in its forked child would change the parent's epoll set.
_abandoned: list["Metrics"] = []

Traffic = dict[tuple[str, str], int]  # Bytes, by direction and peer.


class Metrics:
    """A Prometheus collector with its HTTP server. Only its own loop touches its state."""

    def __init__(
        self, job: Job, period: float, journal: Journal | None, link_faults: Counter[str]
    ) -> None:
        self._job, self._period, self._journal = job, period, journal
        self._link_faults = link_faults  # The routers' threads add to it.
        self._routers: list[Router] = []
        self._resizes = self._earlier_retries = 0
        self._last_count: tuple[float, Traffic] = time.monotonic(), {}
        self._rates: dict[tuple[str, str], float] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._thread = LoopThread("kungfu-metrics")
        self._server = self._thread.run(self._serve())
        self.url = f"{self._server.url}/metrics"

    def note_job(self, job: Job) -> None:
        self._thread.loop.call_soon_threadsafe(self._set_job, job)

    def add_router(self, router: Router) -> None:
        self._thread.loop.call_soon_threadsafe(self._routers.append, router)

    def remove_router(self, router: Router) -> None:
        self._thread.loop.call_soon_threadsafe(self._forget, router)

    def abandon_after_fork(self) -> None:
        _abandoned.append(self)
        self._server.abandon_after_fork()

    def collect(self) -> Iterator[Metric]:
        yield from self._of_traffic()
        yield from self._of_calls()
        retries = self._earlier_retries + sum(stats_of(each).failed_dials for each in self._routers)
        yield CounterMetricFamily("kungfu_retries", "Connection attempts that failed.", retries)
        resumes, bad = self._link_faults["resumes"], self._link_faults["bad_records"]
        yield CounterMetricFamily("kungfu_link_resumes", "Broken links that were resumed.", resumes)
        yield CounterMetricFamily("kungfu_link_bad_records", "Records that came damaged.", bad)
        yield CounterMetricFamily("kungfu_resizes", "Changes of membership.", self._resizes)
        yield GaugeMetricFamily("kungfu_rank", "This worker's rank.", self._job.rank)
        yield GaugeMetricFamily("kungfu_size", "The number of ranks.", self._job.size)
        yield GaugeMetricFamily("kungfu_membership_version", "Its version.", self._job.version)

    def _of_traffic(self) -> Iterator[Metric]:
        traffic = self._count()
        for way, verb in [("egress", "sent to"), ("ingress", "received from")]:
            # Untyped, since the client would add "_total" to the name of a counter.
            total = UnknownMetricFamily(f"{way}_total_bytes", f"Bytes {verb} it.", labels=["peer"])
            rate = GaugeMetricFamily(f"{way}_rate_bytes_per_sec", "Per second.", labels=["peer"])
            for key, count in traffic.items():
                if key[0] == way:
                    total.add_metric([key[1]], count)
                    rate.add_metric([key[1]], self._rates.get(key, 0.0))
            yield from (total, rate)

    def _of_calls(self) -> Iterator[Metric]:
        tracks = self._journal.file.tracks() if self._journal else []
        calls = CounterMetricFamily("kungfu_calls", "Calls that have ended.", labels=["kind"])
        busy = CounterMetricFamily("kungfu_call_seconds", "Their durations.", labels=["kind"])
        for kind, is_collective in [("collective", True), ("peer_to_peer", False)]:
            own = [track for track in tracks if track.is_collective == is_collective]
            calls.add_metric([kind], sum(track.ended for track in own))
            busy.add_metric([kind], sum(track.busy_ns for track in own) / 1e9)
        yield from (calls, busy)
        waited, size = sum(t.waited_ns for t in tracks) / 1e9, sum(t.bytes for t in tracks)
        yield CounterMetricFamily("kungfu_wait_seconds", "Waits for the last rank to call.", waited)
        yield CounterMetricFamily("kungfu_collective_bytes", "The inputs of collectives.", size)
        ages = [t.oldest.ended_ns - t.oldest.begun_ns for t in tracks if t.oldest]
        oldest = max(ages, default=0) / 1e9
        yield GaugeMetricFamily("kungfu_open_call_seconds", "The oldest open call's age.", oldest)

    def _count(self) -> Traffic:
        traffic: Traffic = {}
        for router in self._routers:
            for peer, counts in stats_of(router).traffic.items():
                for way, count in zip(("egress", "ingress"), counts, strict=True):
                    traffic[way, peer] = traffic.get((way, peer), 0) + count
        return traffic

    def _measure_rates(self) -> None:
        (then, before), now, traffic = self._last_count, time.monotonic(), self._count()
        self._rates = {
            key: max(count - before.get(key, 0), 0) / (now - then) for key, count in traffic.items()
        }
        self._last_count = now, traffic
        self._thread.loop.call_later(self._period, self._measure_rates)

    def _set_job(self, job: Job) -> None:
        self._resizes += job.version > self._job.version
        self._job = job

    def _forget(self, router: Router) -> None:
        if router in self._routers:
            self._routers.remove(router)
            self._earlier_retries += stats_of(router).failed_dials

    async def _serve(self) -> HttpServer:
        job = self._job
        slot = job.rank if job.local_rank is None else job.local_rank
        port = (job.port or _FIRST_WORKER_PORT + slot) + _PORT_OFFSET
        try:
            await (server := HttpServer(job.host, port, self._answer)).start()
        except (OSError, OverflowError) as error:
            await (server := HttpServer(job.host, 0, self._answer)).start()
            logger.warning(
                "rank %d serves its metrics at %s/metrics, since it cannot have port %d: %s. "
                "-port-range moves the ports.",
                *(job.rank, server.url, port, error),
            )
        asyncio.get_running_loop().call_later(self._period, self._measure_rates)
        return server

    async def _answer(self, request: HttpRequest) -> HttpResponse:
        if request.path != "/metrics":
            return HttpResponse(404, b"The metrics are at /metrics.\n")
        return HttpResponse(200, generate_latest(self._registry), _CONTENT_TYPE)
