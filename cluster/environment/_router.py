"""Builds the router that a job and its settings describe."""

from kungfu.cluster.environment._job import Job
from kungfu.cluster.environment._settings import Settings
from kungfu.transport import TLS, Router, join_address


def make_router(job: Job, settings: Settings) -> Router:
    return Router(
        join_address(job.host, job.port),
        secret=job.secret,
        job_id=job.job_id,
        version=job.version,
        shared_memory=settings.shared_memory,
        timeout=settings.timeout,
        link_timeout=settings.link_timeout,
        tls=settings.tls and TLS(*settings.tls),
        family=settings.family,
    )
