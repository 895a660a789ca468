import os
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest

from kungfu.cluster.environment import Job
from kungfu.cluster.stores import StoreServerThread, open_store, parse_store_url
from support import services


@dataclass(frozen=True)
class Place:
    """A running store, and a job id that no other test uses."""

    url: str
    job_id: str
    secret: bytes = b"open sesame"

    def open(self, **changes):
        options = {"job_id": self.job_id, "secret": self.secret, "timeout": 30}
        return open_store(self.url, **options | changes)

    def job(self, rank, size, **changes):
        fields = {"host": "127.0.0.1", "port": 0, "job_id": self.job_id, "secret": self.secret}
        return Job(rank, size, rendezvous=self.url, **fields | changes)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    starters = {
        "redis": services.redis_server,
        "etcd": services.etcd_server,
        "torch": lambda folder: services.torch_server(),
    }
    urls = {}
    with ExitStack() as stack:

        def url_of(kind):
            if kind not in urls:
                urls[kind] = stack.enter_context(starters[kind](tmp_path_factory.mktemp(kind)))
            return urls[kind]

        yield url_of


@pytest.fixture(params=["tcp", "unix", "file", "redis", "etcd", "torch"])
def place(request, shared_server, tmp_path):
    job_id = f"job/{os.urandom(4).hex()} é"
    if request.param == "tcp":
        with services.store_server(job_id, Place.secret) as url:
            yield Place(url, job_id)
    elif request.param == "unix":
        place = Place(f"unix://{job_id * 20}", job_id)
        url = parse_store_url(place.url)
        with closing(StoreServerThread(url, job_id, place.secret, "127.0.0.1", 0)):
            yield place
    elif request.param == "file":
        yield Place(f"file://{tmp_path}/a folder/to make", job_id)
    else:
        yield Place(shared_server(request.param), job_id)


@pytest.fixture(params=["tcp", "unix"])
def unserved(request):
    """An address at which nothing listens, so that rank 0 must serve."""
    name = os.urandom(8).hex()
    urls = {"tcp": f"tcp://127.0.0.1:{services.free_port()}", "unix": f"unix://{name}"}
    return Place(urls[request.param], name)
